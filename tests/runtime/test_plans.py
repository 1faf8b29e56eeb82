"""One run passes through every plan, a stop and a checkpoint between each two, and must match one plain process."""

import pytest

from benchmarks.gangs import finish, output
from rota_runtime import Plan
from rota_runtime.errors import STOPPED
from tests.runtime.training import Training, assert_matches_reference, logged

ROUTES = {
    "data": [
        (1, Plan()),
        (3, Plan(accumulation=3, checkpointing=True)),
        (2, Plan(zero=2, accumulation=2)),
        (5, Plan(zero=3, accumulation=4, checkpointing=True)),
        (1, Plan(zero=2, offload=True, accumulation=2)),
        (2, Plan(zero=3, offload=True)),
        (5, Plan(accumulation=3)),
    ],
    "model": [
        (2, Plan(tensor=2)),
        (3, Plan(pipeline=3, accumulation=2, checkpointing=True)),
        (4, Plan(tensor=2, zero=3, checkpointing=True)),
        (4, Plan(pipeline=2, accumulation=3)),
        (4, Plan(pipeline=2, accumulation=2, zero=2, offload=True)),
        (1, Plan()),
    ],
    "3d": [
        (8, Plan(tensor=2, pipeline=2, accumulation=2, zero=3, checkpointing=True)),
        (8, Plan(tensor=2, pipeline=2, accumulation=3)),
    ],
}


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
@pytest.mark.parametrize("route", ROUTES)
def test_changes_of_plan_and_size_leave_the_loss_unchanged(workers, route, kind):
    legs = ROUTES[route]
    training = Training(kind, steps=2 * len(legs))
    for leg, (size, plan) in enumerate(legs, 1):
        last = leg == len(legs)
        gang = workers.gang(training.but(plan=plan, stop_after=None if last else 2 * leg), size)
        finish(gang, 0 if last else STOPPED)
        assert logged(workers.folder)[-1]["step"] == 2 * leg - 1
        assert "Warning" not in output(gang)
    assert_matches_reference(workers.folder, training)
