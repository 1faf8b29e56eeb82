import pytest

from benchmarks.gangs import PRELOADED, Workers

PRELOADED += ["pytest", "rota_runtime.huggingface", "transformers.models.llama.modeling_llama"]


@pytest.fixture
def workers(tmp_path):
    with Workers(tmp_path) as started:
        yield started
