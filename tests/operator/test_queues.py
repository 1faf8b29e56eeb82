"""Queue objects, priorities and time-sharing, from the API to the planner and back."""

import pytest

from e2e.builders import job
from tests.operator.world import NAMESPACE

LINEAR = {("A100", gpus): float(gpus) for gpus in (1, 4, 8, 16)}


def queue_status(world, name):
    return world.api.objects["queues"][None, name]["status"]


def condition(world, queue, kind):
    return next(each for each in queue_status(world, queue)["conditions"] if each["type"] == kind)


def test_a_borrower_shrinks_by_just_what_the_owner_takes_back(world):
    world.nodes("A100", 4, 4)
    world.add("queues", "owner", guarantee={"A100": 4})
    world.add("queues", "borrower", guarantee={"A100": 8})
    elastic = job("elastic", (8, 16), speeds=LINEAR, steps=10**6, queue="borrower")
    elastic["spec"]["gpus"]["sizes"] = [8, 12, 16]
    world.start(elastic)
    assert world.gpus("elastic") == 16
    world.start(job("newcomer", 4, queue="owner"))
    world.assert_still()
    assert (world.gpus("elastic"), world.gpus("newcomer")) == (12, 4)


def test_a_job_that_cannot_resume_does_not_borrow(world):
    world.nodes("A100", 1, 8)
    world.add("queues", "owner", guarantee={"A100": 8})
    world.add("queues", "guest")
    world.start(job("fixed", 4, queue="guest"), job("loose", 4, queue="guest", resumable=True))
    world.assert_still()
    assert (world.state("fixed"), world.gpus("loose")) == (("Waiting", "Quota"), 4)


def test_a_lowered_limit_shows_admits_nothing_and_shrinks_only_what_can_resume(world):
    world.nodes("A100", 4, 8)
    queue = world.add("queues", "team", limit={"A100": 16})
    world.start(job("fixed", 12, queue="team"))
    world.start(job("loose", 4, queue="team", resumable=True))
    world.api.edit("queues", queue, {"spec": {"limit": {"A100": 8}}})
    world.start(job("new", 1, queue="team"))
    world.wait(1)
    world.assert_still()
    assert [world.gpus(name) for name in ("fixed", "loose", "new")] == [12, 0, 0]
    assert condition(world, "team", "OverLimit")["message"] == "12 A100 in use, limit 8"


def test_the_largest_weights_are_stable(world):
    world.nodes("A100", 1, 8)
    for name in "ab":
        world.add("queues", name, weight=1e6)
        world.start(job(name, (1, 8), speeds=LINEAR, queue=name))
    world.assert_still()
    assert (world.gpus("a"), world.gpus("b")) == (4, 4)


@pytest.mark.parametrize(
    ("asked", "outcome"),
    [
        (None, "mine"),
        ("open", "open"),
        ("theirs", "QueueNotAllowed"),
        ("under-theirs", "QueueNotAllowed"),
        ("typo", "UnknownQueue"),
        ("orphan", "UnknownQueue"),
        ("loop", "UnknownQueue"),
        ("blank", "UnknownQueue"),
    ],
)
def test_which_queue_a_job_may_use(world, asked, outcome):
    world.nodes("A100", 1, 8)
    world.add("queues", "default")
    world.add("queues", "open")
    world.add("queues", "mine", namespaces=[NAMESPACE])
    world.add("queues", "theirs", namespaces=["other"])
    world.add("queues", "under-theirs", parent="theirs")
    world.add("queues", "orphan", parent="gone")
    world.add("queues", "loop", parent="loop")
    world.add("queues", "blank", limit={"": 1})
    world.start(job("bert", 1, queue=asked))
    assert outcome == (world.planned("bert").queue if world.gpus("bert") else world.status("bert")["reason"])
    assert condition(world, "loop", "Ready")["status"] == "False"


def test_a_job_runs_on_when_its_queue_is_deleted(world):
    world.nodes("A100", 1, 8)
    world.add("queues", "other")
    queue = world.add("queues", "team")
    world.start(job("bert", 8, queue="team"))
    world.api.remove("queues", queue)
    world.assert_still()
    assert world.endings("bert") == []


def test_a_higher_priority_takes_the_gpus_within_a_queue(world):
    world.nodes("A100", 1, 8)
    world.start(job("low", 8, speeds=LINEAR, steps=1000, resumable=True))
    world.start(job("high", 8, speeds=LINEAR, steps=10**7, priority=1))
    world.assert_still()
    assert (world.gpus("low"), world.gpus("high")) == (0, 8)


def test_gpu_time_is_counted_across_a_restart_and_outlives_the_job(world):
    world.nodes("A100", 1, 8)
    world.add("queues", "org")
    world.add("queues", "team", parent="org")
    world.start(job("bert", 8, queue="team"), job("huge", 64, queue="team"))
    world.wait(100)
    assert queue_status(world, "org")["used"] == {"A100": 8}
    assert [queue_status(world, "team")[key] for key in ("runningJobs", "waitingJobs", "gpuSeconds")] == [1, 1, 800]
    world.restart()
    world.wait(100)
    assert world.planned("bert").gpu_seconds == 1600
    world.api.delete_pod(world.pods("bert")[0])
    world.api.remove("trainingjobs", world.job("bert"))
    world.settle()
    world.wait(100)
    assert queue_status(world, "team")["gpuSeconds"] == 1600
    assert 1500 < world.snapshots[-1].queues[1].recent_gpu_seconds < 1600


def test_jobs_take_turns_under_a_time_sharing_policy_across_restarts(world):
    world.restart(policy="max-min-fairness", round_seconds=100, restart_seconds=1, resync_seconds=1e6)
    world.nodes("A100", 1, 8)
    world.start(*(job(name, 8, speeds=LINEAR, resumable=True, weight=weight) for name, weight in (("a", 1), ("b", 3))))
    seconds = {"a": 0, "b": 0}
    for step in range(160):
        seconds["a" if world.gpus("a") else "b"] += 50
        world.wait(50)
        if step % 25 == 0:
            world.restart()
    assert seconds["b"] / 8000 == pytest.approx(0.75, abs=0.06)
    assert world.status("a")["turn"]["shares"] == {"A100": pytest.approx(0.25, abs=0.01)}
    assert world.status("a")["retries"] == 0


def test_the_cost_policy_sees_prices_and_deadlines(world):
    world.restart(policy="cost")
    for gpu_type, price in (("A100", 10.0), ("T4", 1.0)):
        world.nodes(gpu_type, 1, 8)
        world.add("gputypes", gpu_type.lower(), pricePerHour=price)
    speeds = {("A100", 1): 4.0, ("T4", 1): 1.0}
    world.submit(job("urgent", 1, speeds=speeds, steps=10_000, deadline="2030-01-01T00:50:00Z"))
    world.start(job("thrifty", 1, speeds=speeds, steps=10_000))
    assert (world.hosts("urgent"), world.hosts("thrifty")) == (["a100-0"], ["t4-1"])
