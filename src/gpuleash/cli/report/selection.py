"""Which part of the log was asked for."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import datetime

from gpuleash import text


@dataclass
class Selection:
    since: datetime | None = None
    until: datetime | None = None
    user: str | None = None
    job: int | str | None = None  # Text is an array task, such as 123_4.
    arrays: dict[str, set[int | None]] = field(default_factory=dict)  # The tasks' own ids, as far as seen.

    def has_time(self, time: float) -> bool:
        if self.since and time < self.since.timestamp():
            return False
        return not self.until or time < self.until.timestamp()

    def clipped(self, start: float, end: float) -> tuple[float, float]:
        """The part of a span that is within the period. If there is none, its end is not after its start."""
        if self.since:
            start = max(start, self.since.timestamp())
        if self.until:
            end = min(end, self.until.timestamp())
        return start, end

    def has_user(self, user: object, uid: object) -> bool:
        return self.user in (None, user, str(uid))

    def learn(self, job: int | None, array: str | None) -> None:
        """Some events name only a task's own id."""
        if array and job and str(self.job) in (array, array.partition("_")[0]):
            self.arrays.setdefault(array, set()).add(job)

    def has_job(self, job: int | None, array: str | None) -> bool:
        return self.job in (None, job, array) or (not array and job in self.arrays.get(str(self.job), ()))


def job(typed: str) -> int | str:
    if task := re.fullmatch(r"([0-9]{1,10})_([0-9]{1,10})", typed.strip()):
        return f"{int(task[1])}_{int(task[2])}"
    try:
        return text.job_id(typed)
    except ValueError:
        raise ValueError(f"'{text.printable(typed)}' is not one job's id, such as 41 or 123_4") from None
