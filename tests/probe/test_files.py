"""A probed script changes no file, whenever and however it saves."""

import pytest

from rota_runtime.probe.confinement import landlock_version
from rota_runtime.probe.refusal import CannotProbe

SAVING = """
    import io, pathlib, shutil, numpy, safetensors.torch
    model = mlp().cuda()
    def loss():
        {}
        return model(batch()).sum()
    train(model, loss)
"""


@pytest.fixture(autouse=True)
def untouched(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.pt").write_text("trained")
    yield
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")} == {"train.py", "out", "out/model.pt"}
    assert (tmp_path / "out/model.pt").read_text() == "trained"


@pytest.mark.parametrize(
    "save",
    [
        "torch.save(model.state_dict(), 'out/model.pt')",
        "torch.save(model, open('out/model.pt', 'wb'))",
        "torch.save({'step': 0}, 'out/model.pt'); assert torch.load('out/model.pt') == {'step': 0}",
        "torch.save(model.state_dict(), 'out/new.pt'); os.replace('out/new.pt', 'out/model.pt')",
        "safetensors.torch.save_file(model.state_dict(), 'out/model.pt')",
        "numpy.save('out/weights', model[0].weight.detach().cpu().numpy())",
        "shutil.rmtree('out'); os.makedirs('out/logs', exist_ok=True); print(1, file=open('out/logs/a', 'a'))",
        "pathlib.Path('out/model.pt').unlink(missing_ok=True); os.rename('out', 'old')",
        "open('out/model.pt', 'r+').write('x'); assert open('out/model.pt').read() == 'xrained'",
    ],
)
def test_saves_before_the_second_step_are_left_out(run, save):
    assert run(SAVING.format(save))["peakMiB"] > 0


@pytest.mark.parametrize(
    ("save", "reason"),
    [
        ("torch.save(model.state_dict(), io.BytesIO())", "saves its model to a stream"),
        ("torch.save(model, 'out/model.pt'); open('out/model.pt', 'rb')", "reads back a checkpoint"),
        ("torch.save(model, 'new.pt'); os.system('cp new.pt out/model.pt')", "starts a program"),
        ("os.truncate('out/model.pt', 0)", "would change out/model.pt"),
    ],
)
def test_saves_that_could_go_further_end_the_run(run, save, reason):
    with pytest.raises(CannotProbe, match=reason):
        run(SAVING.format(save))


def test_handlers_do_not_run_when_the_probe_stops(run, capfd):
    run("""
        import atexit
        atexit.register(print, "saving")
        model = mlp().cuda()
        try:
            train(model, lambda: model(batch()).sum())
        finally:
            print("saving", flush=True)
    """)
    assert "saving" not in capfd.readouterr().out


@pytest.mark.skipif(landlock_version() < 3, reason="the kernel has no Landlock")
def test_other_programs_cannot_write_either(run):
    run(SAVING.format("assert os.system('echo > out/model.pt || rm -r out')"))
