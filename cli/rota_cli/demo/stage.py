"""Tells a demo's story: as a live screen on a terminal, and as one report for each scene anywhere else."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from rota_cli.demo.view import View
from rota_cli.documents import read_documents
from rota_cli.errors import UserError
from rota_cli.sandbox.api import Object
from rota_cli.sandbox.lifecycle import Sandbox

_FRAME_SECONDS = 0.25
_PATIENCE_SECONDS = 240


class Stage:
    def __init__(self, sandbox: Sandbox, preface: str, pause_seconds: float) -> None:
        self.sandbox, self.view = sandbox, View([], {})
        self.footer: Callable[[], RenderableType] = Group
        self._preface, self._pause_seconds = Text(preface, "dim"), pause_seconds
        self._story: list[Text] = []
        self._began_at = time.monotonic()
        self._console = Console(highlight=False)
        self._live = Live(console=self._console, auto_refresh=False)

    @contextmanager
    def shown(self) -> Iterator[None]:
        if self._console.is_interactive:
            with self._live:
                yield
        else:
            self._console.print(self._preface, end="\n\n", soft_wrap=True)
            yield

    def submit(self, file: Path, edit: Callable[[Object], None] = lambda _: None) -> None:
        for manifest in read_documents(file):
            edit(manifest)
            self.sandbox.api.create(manifest, "default")

    def announce(self, event: str) -> None:
        """Say what the demo does next."""
        self._tell(Text(event, "bold"))

    def until(self, expected: str, happened: Callable[[View], object]) -> View:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not happened(self._frame()):
            failed = [f"{job}: {status.message}" for job, status in self.view.jobs.items() if status.phase == "Failed"]
            if failed or time.monotonic() > deadline:
                cause = failed[0] if failed else f"the demo waited {_PATIENCE_SECONDS} s in vain for {expected}"
                raise UserError(cause, f"See {self.sandbox.folder.logs}")
            time.sleep(_FRAME_SECONDS)
        return self.view

    def report(self, outcome: str) -> None:
        """Say what rota did, and leave time to read it."""
        self._tell(Text(f"  {outcome}"))
        resume_at = time.monotonic() + self._pause_seconds
        self.until("the pause to end", lambda _: time.monotonic() >= resume_at)
        if not self._console.is_interactive:
            self._console.print(Group("", self.view, self.footer(), ""))

    def save_picture(self, file: Path) -> None:
        console = Console(record=True, width=82, file=io.StringIO(), force_terminal=True, color_system="truecolor")
        console.print(self._screen())
        console.save_svg(str(file), title="rota demo")

    def _tell(self, line: Text) -> None:
        self._story.append(Text.assemble((f"{time.monotonic() - self._began_at:5.1f} s  ", "dim"), line))
        if not self._console.is_interactive:
            self._console.print(self._story[-1], soft_wrap=True)

    def _frame(self) -> View:
        self.view = View.read(self.sandbox.api)
        if self._console.is_interactive:
            self._live.update(self._screen(), refresh=True)
        return self.view

    def _screen(self) -> RenderableType:
        return Group(self._preface, "", self.view, self.footer(), "", *self._story)
