"""Times as people type them and as the log has them."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone

from gpuleash.text import printable

UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
DAYS_BACK = {"today": 0, "yesterday": 1}


def typed(text: str) -> datetime:
    """A time with no zone is local, and a day starts at midnight, as with sacct and journalctl."""
    word, now = text.strip().lower(), datetime.now(timezone.utc)
    try:
        if word == "now":
            return now
        if word in DAYS_BACK:
            midnight = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0)
            return (midnight - timedelta(DAYS_BACK[word])).astimezone(timezone.utc)
        if ago := re.fullmatch(r"(?:now-)?(\d+(?:\.\d+)?) ?([a-z]+)(?: ago)?", word):
            (unit,) = (seconds for name, seconds in UNITS.items() if name.startswith(ago[2]))
            return now - timedelta(seconds=float(ago[1]) * unit)
        return _iso(word.upper()).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        examples = "7d, 12h, 30m, yesterday, 2026-03-01 or 2026-03-01T14:30"
        raise ValueError(f"'{printable(text)}' is not a time, such as {examples}") from None


def logged(text: str) -> datetime:
    time = _iso(text)
    return time.astimezone(timezone.utc) if time.tzinfo else time.replace(tzinfo=timezone.utc)


def shown(time: datetime | None) -> str | None:
    return time.isoformat(timespec="seconds").replace("+00:00", "Z") if time else None


def _iso(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))  # Python takes the Z only from 3.11.
