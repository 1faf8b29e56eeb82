import pytest

from benchmarks.gangs import Workers


@pytest.fixture
def workers(tmp_path):
    with Workers(tmp_path) as started:
        yield started
