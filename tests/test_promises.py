"""docs/promises.md may name only tests that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/promises.md").read_text()
NAMED_TEST = re.compile(r"`([\w/]+\.py)::(\w+)`")


def test_every_promise_and_hard_case_names_a_test():
    promises = re.findall(r"^## \d+\..*?(?=^## )", PAGE, re.MULTILINE | re.DOTALL)
    cases = PAGE.partition("|---|---|---|\n")[2].splitlines()
    assert promises and cases
    assert [text for text in (*promises, *cases) if not NAMED_TEST.search(text)] == []


def test_the_named_tests_exist():
    named = NAMED_TEST.findall(PAGE)
    assert [(file, name) for file, name in named if f"\ndef {name}(" not in (ROOT / file).read_text()] == []
