"""The command line and the output that all benchmarks share."""

import argparse
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def table(title: str, rows: Iterable[Mapping[str, object]]) -> None:
    """Print rows that have the same keys."""
    rows = list(rows)
    shown = Table(*rows[0], title=title)
    for row in rows:
        shown.add_row(*(Text(f"{cell:.4g}" if isinstance(cell, float) else str(cell)) for cell in row.values()))
    Console(width=160).print(shown)


def run(measure: Callable[[Path], Mapping[str, Any]], description: str | None) -> None:
    """Call `measure` with the data folder. With --json, what it returns is the last line printed."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the data sets' folder: see docs/benchmarks.md")
    parser.add_argument("--json", action="store_true", help="end with the results as one JSON object")
    options = parser.parse_args()
    results = measure(options.data)
    if options.json:
        print(json.dumps(results))
