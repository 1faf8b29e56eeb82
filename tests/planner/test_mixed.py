"""Running jobs that span GPU types: what a change costs them, and which changes they make."""

import pytest

from rota_scheduler.candidates.menu import Menu
from rota_scheduler.snapshot import JobClass, Stalls, Throughput
from rota_scheduler.terms import MIXED, Assignment, Worker

from .scenarios import job, nodes, settled, snapshot

STALLS = Stalls(restart=300, grow=2, shrink=1)
BOTH = ("a100-0", "a100-1", "v100-0", "v100-1")


def cluster(a100, v100):
    return nodes(a100, 4) + nodes(v100, 4, "V100")


def live(*hosts, v100=0.5, **fields):
    """Its speed is one step a second for each A100, and `v100` for each V100."""
    workers = tuple(Worker(host, host[:4].upper(), 4) for host in hosts)
    types = {worker.gpu_type for worker in workers}
    current = Assignment(MIXED if len(types) > 1 else types.pop(), 4 * len(hosts), workers) if hosts else None
    rows = tuple(Throughput(name, n, n * each) for name, each in (("A100", 1), ("V100", v100)) for n in (4, 16))
    usual = {"throughput": rows, "stalls": STALLS, "steps_remaining": 1e7, "live_resize": True, "mixed_types": True}
    return job("m", (4, 16), sizes=(4, 8, 12, 16), per_node=4, current=current, **usual | fields)


def hosts(result):
    return {worker.node for worker in result.assignments["m"].workers}


def test_a_live_job_on_one_type_grows_onto_another_and_keeps_its_pods():
    filler = live("a100-0", "a100-1", job_class=JobClass.OPPORTUNISTIC)
    assert hosts(settled(snapshot(cluster(2, 2), [filler]))) == set(BOTH)


@pytest.mark.parametrize(
    ("target", "fields", "stall"),
    [
        (("A100", 8), {}, STALLS.shrink),
        (("V100", 4), {}, STALLS.shrink),
        (("A100", 12), {}, STALLS.shrink + STALLS.grow),
        (("T4", 4), {}, STALLS.restart),
        (("A100", 8), {"live_resize": False}, STALLS.restart),
    ],
)
def test_leaving_a_mix_is_live_if_a_pod_stays(target, fields, stall):
    menu = Menu(snapshot(cluster(3, 2) + nodes(1, 4, "T4"), [live(*BOTH, **fields)]))
    rows, pool = menu.rows, menu.fleet.pool_index[target[0]]
    assert rows.stall[(rows.pool == pool) & (rows.gpus == target[1])].tolist() == [stall]


def test_a_newcomer_keeps_off_the_pods_that_a_mixed_job_keeps():
    mixed = live("a100-0", "v100-0", job_class=JobClass.OPPORTUNISTIC)
    result = settled(snapshot(cluster(3, 2), [mixed, job("new", 4, gpu_types=("A100",))]))
    assert hosts(result) > {"a100-0", "v100-0"}


def test_a_mixed_job_swaps_slow_gpus_for_fast_ones_that_come_free():
    kept = hosts(settled(snapshot(cluster(3, 2), [live(*BOTH)])))
    assert kept > {"a100-0", "a100-1", "a100-2"} and len(kept) == 4
