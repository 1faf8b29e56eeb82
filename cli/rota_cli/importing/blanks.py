"""Finds what was left to be filled in, by envsubst or by hand."""

import re
from collections.abc import Iterator

from rota_cli.importing.command_line import scripts
from rota_cli.importing.fields import Json

_VARIABLE = re.compile(r"(?<![$\\])\$(?:\{([A-Za-z_]\w*)[^}]*\}|([A-Za-z_]\w*))")
_BY_HAND = re.compile(r"<[A-Za-z][\w-]{2,}>")
_PROSE = ("annotations", "managedFields", "status", "exec")


def unfilled(manifest: Json) -> tuple[list[str], list[str]]:
    """Blanks with which the job can't run, and those that may be meant as they are.

    Kubernetes fills in only `$(NAME)`. So `$NAME` is a blank, unless a shell or the program gets to read it.
    """
    certain, possible = dict[str, None](), dict[str, None]()
    for key, text, read_as_is in _texts(manifest, ""):
        for found in _VARIABLE.finditer(text):
            name = f"${found[1] or found[2]}"
            if read_as_is or (key == "value" and found[0] == text):
                certain[name] = None
            elif key == "value":
                possible[name] = None
        if _BY_HAND.fullmatch(text) or (read_as_is and _BY_HAND.search(text)):
            (certain if key in ("image", "name") else possible).update(dict.fromkeys(_BY_HAND.findall(text)))
    return list(certain), list(possible)


def _texts(value: object, key: str) -> Iterator[tuple[str, str, bool]]:
    """Each string, with its key and whether nothing would expand a variable in it."""
    if isinstance(value, str):
        yield key, value, key != "value"
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name not in (*_PROSE, "command", "args"):
                yield from _texts(item, name)
        yield from _command(value)


def _command(container: Json) -> Iterator[tuple[str, str, bool]]:
    lists = [each if isinstance(each := container.get(key), list) else [] for key in ("command", "args")]
    words = [str(word) for each in lists for word in each]
    if not (scripts(words) and (len(words) > 1 or not lists[0])):
        # An unknown entrypoint may be a shell, and a word with spaces may be a program in another language.
        yield from (("command", word, bool(lists[0])) for word in words if not re.search(r"\s", word))
