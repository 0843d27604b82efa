"""For `--prove`: the jobs that the controller still knows."""

from __future__ import annotations

from typing import NamedTuple

from gpuleash.cli.doctor.node_setup import NodeSetup

FIELDS = ("JobID", "State", "StartTime", "EndTime", "BatchFlag", "BatchHost", "Partition", "Reason")
ENDED = {"COMPLETED", "FAILED", "TIMEOUT", "CANCELLED", "OUT_OF_MEMORY", "PREEMPTED", "DEADLINE"}
LOST = {"NODE_FAIL", "BOOT_FAIL"}


class Job(NamedTuple):
    id: int
    state: str
    start: int  # Unix time, rounded down. 0 if there is none.
    end: int
    batch_host: str | None
    partition: str
    reason: str

    @property
    def over(self) -> bool:
        """Until its Epilog has returned, a job is COMPLETING."""
        return self.state in ENDED | LOST


def jobs(setup: NodeSetup, selection: str) -> list[Job]:
    """`selection` is an option of squeue's. Raises ProgramError."""
    columns = ",".join(f"{field}:|" for field in FIELDS)
    listing = setup.ask("squeue", "--noheader", "--all", "--states=all", f"--Format={columns}", selection)
    rows = (line.split("|")[: len(FIELDS)] for line in listing.splitlines() if line.count("|") >= len(FIELDS))
    return [
        Job(int(job), state, _time(start), _time(end), host if batch != "0" else None, partition, reason)
        for job, state, start, end, batch, host, partition, reason in rows
    ]


def _time(text: str) -> int:
    return int(text) if text.isdecimal() else 0
