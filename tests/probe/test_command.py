import json
import subprocess
import sys

from rota_runtime.probe.__main__ import main


def test_the_last_line_and_the_output_file_hold_the_result(script, tmp_path):
    path = script("""
        import sys
        print("no newline", end="")
        assert sys.argv[1:] == ["--output", "mine"]
        model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(16)))
        model[0].extra = nn.ParameterList(torch.randn(2048, 2048) * 0.02 for _ in range(64))
        model.cuda()
        def loss():
            resident_pages = int(open("/proc/self/statm").read().split()[1])
            assert resident_pages * os.sysconf("SC_PAGE_SIZE") < 2**30
            return model(batch(65536, 8192)).sum() + sum(weight.sum() for weight in model[0].extra)
        train(model, loss)
    """)
    command = [sys.executable, "-m", "rota_runtime.probe", "--output", "result", str(path), "--output", "mine"]
    last_line = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    assert (tmp_path / "result").read_text() == f"{last_line}\n"
    assert list(json.loads(last_line)) == ["peakMiB", "reserveMiB", "flopsPerStep"]
    assert json.loads(last_line)["peakMiB"] > 40_000


def test_a_reason_is_one_line_and_fits_a_termination_message(script, tmp_path):
    path = script("raise ValueError('bad\\nnews ' * 5000)")
    assert main(["--output", "result", str(path)]) == 1
    assert json.loads((tmp_path / "result").read_text())["error"].startswith("the script raised ValueError: bad news")
    assert (tmp_path / "result").stat().st_size < 4096


def test_a_missing_script(capsys):
    assert main(["nowhere.py"]) == 1
    assert capsys.readouterr().err == "cannot probe: nowhere.py is not a file\n"
