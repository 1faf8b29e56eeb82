"""Prints a CUDA training script's GPU memory and FLOPs a step, as JSON on the last line. Needs no GPU."""

import argparse
import json
import signal
import sys
import textwrap
from pathlib import Path

from rota_runtime.probe.refusal import CannotProbe
from rota_runtime.probe.runs import probe

REASON_CHARACTERS = 1000  # a pod's termination message holds 4096 bytes


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m rota_runtime.probe", description=__doc__)
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the last line to this file")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for each run (default: 600)")
    parser.add_argument("script", type=Path, help="the training script, unmodified")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own arguments")
    options = parser.parse_args(argv)
    try:
        line, status = json.dumps(probe(options.script, options.arguments, options.timeout)), 0
    except CannotProbe as error:
        reason = textwrap.shorten(str(error), REASON_CHARACTERS)
        print(f"cannot probe: {reason}", file=sys.stderr)
        line, status = json.dumps({"error": reason}, ensure_ascii=False), 1
    print(f"\n{line}", flush=True)  # the script may have stopped in the middle of a line
    if options.output:
        try:
            options.output.write_text(f"{line}\n", encoding="utf-8")
        except OSError as error:
            parser.exit(1, f"cannot write {options.output}: {error.strerror}\n")
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the script is ended too
    sys.exit(main())
