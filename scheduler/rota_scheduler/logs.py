"""One JSON object a line on standard error, the same from the operator, the extender and the planner's process."""

import logging

from pythonjsonlogger.json import JsonFormatter


def configure(level: str) -> None:
    """Route all logging to JSON. What a call passes as `extra` becomes fields."""
    handler = logging.StreamHandler()
    names = {"levelname": "level", "name": "logger"}
    handler.setFormatter(JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=names, timestamp="time"))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
