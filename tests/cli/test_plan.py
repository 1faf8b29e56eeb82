import json
import subprocess
import sys

import pytest

from rota_cli.documents import read_documents
from rota_cli.errors import UserError
from rota_cli.sandbox.bundled import EXAMPLES

SNAPSHOT = {"nodes": [{"name": "n0", "gpuType": "A100", "gpus": 8}], "jobs": [{"name": "é", "stepsRemaining": 1e5}]}
AS_YAML = "# saved\n---\nnodes:\n- {name: n0, gpuType: A100, gpus: 8}\n\njobs:\n- name: é\n  stepsRemaining: 1e5\n---\n"


def rota(*arguments, stdin=""):
    command = [sys.executable, "-c", "from rota_cli.main import main; main()", *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True)


@pytest.mark.parametrize("text", [AS_YAML, json.dumps(SNAPSHOT, indent="\t", ensure_ascii=False)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding, newline):
    file = tmp_path / "snapshot"
    file.write_text(text, encoding, newline=newline)
    assert read_documents(file) == [SNAPSHOT]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a: [1,\nb: }", "line 2"),
        (b"a: \xe9", "UTF-8"),
        (b"- " * 100_000, "nested deeper"),
        (b"&a [*a]", "aliases"),
        (b"a0: &a0 [x]\n" + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (i + 1, i + 1, i, i) for i in range(40)), "aliases"),
    ],
    ids=["syntax", "encoding", "depth", "cycle", "bomb"],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    file = tmp_path / "bad"
    file.write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_documents(file)


def test_the_example_is_planned_from_standard_input():
    plan = json.loads(rota("plan", "-", stdin=(EXAMPLES / "snapshot.yaml").read_text()).stdout)
    assert {job: given["gpuType"] for job, given in plan["assignments"].items()} == {
        "team/bert": "A100",
        "team/resnet": "V100",
    }
    assert list(plan["waiting"]) == ["team/too-large"]


@pytest.mark.parametrize(
    ("file", "stdin", "cause"),
    [
        ("missing.json", "", "No such file"),
        ("-", "", "0 documents"),
        ("-", '{"nodes": [{}], "jobs": []}', "name"),
        ("-", '{"nodes": [], "jobs": [{"name": "a", "stepsRemaining": NaN}]}', "jobs[0].stepsRemaining"),
        ("-", r'{"nodes": [], "jobs": [{"name": "\ud800"}]}', "surrogate"),
    ],
)
def test_an_error_is_one_line(file, stdin, cause):
    done = rota("plan", file, stdin=stdin)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr


def test_help_loads_no_heavy_library():
    code = "import sys, rota_cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "kubernetes", "pydantic", "rich.console", "aiohttp"} & set(loaded)
