"""A sweep's one NVML session. It is opened only when there is something to measure, and never keeps a sweep waiting."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection

from gpuleash.model import gpu_numbers
from gpuleash.node import proc
from gpuleash.node.history import HELPER, History
from gpuleash.node.nvml import LATE, Gpu, Nvml, Unavailable

FIRST_SECONDS = 1.5  # A signal waits for the first reading until its helper has been blocked for this long,
BUSY_SECONDS = 5.0  # or this long in all.
AGAIN_SECONDS = 0.5
QUICK_SECONDS = 0.02
STUCK_SECONDS = 5.0  # A helper that has outlived its sweep by this much is stuck in the driver.
LATEST_SECONDS = 30.0  # How long a first answer is hoped for. Without persistence mode, 25 s has been seen.


def is_running(pid: int) -> bool:
    try:
        process = proc.process(pid)
    except PermissionError:
        return True
    return process is not None and not process.dead


def dead_pids(gpu: Gpu) -> list[int]:
    """NVML names whoever made a context, and never the forked children that keep it."""
    return [pid for pid, _ in gpu.blamed if not is_running(pid)]


def unexplained_mib(gpu: Gpu) -> int | None:
    """Memory in use, less what NVML assigns to running processes. None where it gives no sizes."""
    return mib_beside_the_living(gpu, dead_pids(gpu))


def mib_beside_the_living(gpu: Gpu, dead: Collection[int]) -> int | None:
    """The same, for a caller that also uses `dead`. A pid that died between two looks would be counted twice."""
    sizes = [size for pid, size in gpu.blamed if pid not in dead]
    if gpu.used_mib is None or gpu.unified or None in sizes:
        return None
    return max(0, gpu.used_mib - sum(filter(None, sizes)))


def may_pin(devices: Collection[str], gpu: int | None) -> bool:
    """nvidiactl or nvidia-uvm alone can pin memory, and does not say on which GPU."""
    numbers = gpu_numbers(set(devices))
    return gpu in numbers if numbers else any(name.startswith("nvidia") for name in devices)


def _await_answer(session: Nvml, opened: float) -> None:
    """A helper that has a CPU, or waits for one on a busy node, has not hung."""
    ran_at = opened
    while not session.is_ready(QUICK_SECONDS):
        if (helper := proc.stat(session.pid)) and helper.state == "R":
            ran_at = proc.now()
        if proc.now() > min(ran_at + FIRST_SECONDS, opened + BUSY_SECONDS):
            return


class Readings:
    def __init__(self, history: History, notice: Callable[[str], None]) -> None:
        self._history, self._notice = history, notice
        self._session: Nvml | None = None
        self._opened: float | None = None
        self._read_at = 0.0
        self.problem = ""  # Why NVML says nothing.
        self.is_absent = False  # It is not installed.
        self.latest: list[Gpu] = []
        self._smi_numbers: dict[int, int] = {}
        self.as_of = 0.0  # The latest reading is no older than this.

    def open(self) -> None:
        if self._opened is not None:
            return
        self._opened = proc.now()
        for pid, note in self._history.living(HELPER).items():
            if not proc.is_alive(*note.sweeper) and note.time + STUCK_SECONDS < self._opened:
                return self._notice(f"NVML is not asked, because pid {pid} is still stuck in it")
        try:
            self._session = Nvml()
        except OSError as error:
            return self._notice(f"NVML is not asked: {error}")
        if helper := proc.stat(self._session.pid):
            self._history.add((self._session.pid, helper.start), HELPER)

    def first(self) -> list[Gpu]:
        """The latest reading, waiting a little if there is none yet."""
        self.open()
        if not self.latest and self._session and self._session.is_asked:
            _await_answer(self._session, self._opened or 0)
        return self.latest or self.read((self._opened or 0) + FIRST_SECONDS - proc.now())

    def read(self, seconds: float) -> list[Gpu]:
        """Returns a new reading, or [] if none comes in time. A later `poll` may still bring it."""
        self.open()
        try:
            if self._session and self._session.is_asked and self.latest:  # That answer would be an old one.
                self._session.read(seconds)
            self.latest = self._session.read(seconds) if self._session else []
            if self._session:
                self.as_of, self.problem = self._session.asked_at, ""
        except Unavailable as error:
            self.latest, self.problem, self.is_absent = [], str(error), error.is_absent
            if self.problem != LATE:
                self.close()
        self._read_at = proc.now()
        self._smi_numbers |= {gpu.minor: index for index, gpu in enumerate(self.latest) if gpu.minor is not None}
        return self.latest

    def smi_numbers(self) -> dict[int, int]:
        """Returns nvidia-smi's number for each /dev/nvidiaN that NVML has named. With no NVML there is only N."""
        if self.is_absent:
            return {minor: minor for minor in gpu_numbers(os.listdir("/dev"))}
        return dict(self._smi_numbers)

    @property
    def helper(self) -> int | None:
        """The pid of the child that asks NVML."""
        return self._session.pid if self._session else None

    @property
    def was_opened(self) -> bool:
        return self._opened is not None

    @property
    def is_awaited(self) -> bool:
        """Whether NVML has yet to answer, and still may."""
        return self._session is not None and not self.latest and proc.now() < (self._opened or 0) + LATEST_SECONDS

    def poll(self, at_once: bool = False) -> None:
        """Take a reading that is ready, and start the next if it is time, or `at_once`. It waits next to no time."""
        if not self._session:
            return
        if at_once or proc.now() > self._read_at + AGAIN_SECONDS:
            self._session.ask()
        if self._session.is_ready(QUICK_SECONDS if at_once else 0):
            self.latest = []
            self.read(FIRST_SECONDS)

    def close(self) -> None:
        if self._session:
            self._session.close()
            if self.problem and not self.is_absent:
                self._notice(f"GPU memory is unknown: {self.problem}")
        self._session, self.latest = None, []
