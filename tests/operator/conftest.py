import logging

import pytest

from tests.operator.world import World


@pytest.fixture
def world(caplog, request):
    """Fails a test in which the operator logs an error, unless it looks at the log: the operator outlives its bugs."""
    world = World()
    yield world
    world.runner.close()
    if "caplog" not in request.function.__code__.co_varnames:
        assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR or each.exc_info]
