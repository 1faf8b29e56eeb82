"""Time, which every module is handed, so that tests can move it."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

Clock = Callable[[], datetime]
LONG_AGO = datetime(1970, 1, 1, tzinfo=UTC)
NEVER = datetime(9000, 1, 1, tzinfo=UTC)


def wall_clock() -> datetime:
    return datetime.now(UTC)


def after(moment: datetime, seconds: float) -> datetime:
    return moment + timedelta(seconds=min(seconds, 1e10))


def since(moment: datetime | None, now: datetime) -> float:
    """Seconds from then to now; 0 if there was no then, or another machine's clock put it in the future."""
    return max(0.0, (now - moment).total_seconds()) if moment else 0.0
