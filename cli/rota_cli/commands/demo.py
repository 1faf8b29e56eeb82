"""`rota demo`: a story on a sandbox of its own, which is gone afterwards."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from rota_cli.commands.sandbox import opened
from rota_cli.errors import UserError

# Played pods restart at once, and the screen should follow their progress closely.
_VALUES = ("config.restartSeconds=2", "config.statusSeconds=1")


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """It stays only after an error that may point to the logs in it."""
    folder, keep = Path(tempfile.mkdtemp(prefix="rota-demo-")), False
    try:
        yield folder
    except UserError:
        keep = any(folder.iterdir())
        raise
    finally:
        if not keep:
            shutil.rmtree(folder)


def demo(
    training: Annotated[bool, typer.Option("--training", help="Really train a small transformer instead.")] = False,
    pause: Annotated[float, typer.Option(min=0, max=30, help="Seconds to rest on each scene.")] = 6,
    svg: Annotated[Path | None, typer.Option(dir_okay=False, help="Save the last screen as a picture.")] = None,
) -> None:
    """Watch rota place and resize jobs on a local sandbox, for about a minute."""
    if training and not (find_spec("torch") and find_spec("rota_runtime")):
        raise UserError("the training demo needs torch and rota-runtime", "Run `make demo-training` in a checkout")
    if svg and not svg.parent.is_dir():
        raise UserError(f"there is no folder {svg.parent}", "Give --svg a path in one that exists")
    with _scratch_folder() as directory, opened(directory, tied=True) as sandbox:
        from rota_cli.demo import scheduling
        from rota_cli.demo import training as real
        from rota_cli.demo.stage import Stage

        story = real if training else scheduling
        print("Starting a Kubernetes control plane and rota on this machine...", flush=True)
        try:
            sandbox.up(story.NODES, _VALUES, run_pods=training, image_folder=real.FOLDER)
            stage = Stage(sandbox, story.PREFACE, pause)
            with stage.shown():
                story.tell(stage)
        finally:
            sandbox.down()
    if svg:
        stage.save_picture(svg)
    print("\nThe sandbox is gone. To try jobs of your own: rota sandbox up")
