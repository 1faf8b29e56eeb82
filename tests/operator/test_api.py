import subprocess
import sys
from pathlib import Path

from rota_operator.api.__main__ import generated_files

ROOT = Path(__file__).parents[2]


def test_generated_files_match_the_models():
    stale = [str(path) for path, text in generated_files().items() if (ROOT / path).read_text() != text]
    assert not stale, "run `python -m rota_operator.api`"


def test_the_api_loads_without_kopf_or_a_client():
    code = "import sys, rota_operator.api.resources; print({'kopf', 'kubernetes', 'ortools'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
