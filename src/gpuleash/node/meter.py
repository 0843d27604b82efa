"""A sweep's one NVML session. It is opened only when there is something to measure, and never keeps a sweep waiting."""

from __future__ import annotations

from collections.abc import Callable, Collection

from gpuleash.model import Snapshot, gpu_numbers
from gpuleash.node import proc
from gpuleash.node.claims import HELPER, Claims
from gpuleash.node.nvml import Gpu, Nvml, Unavailable

FIRST_SECONDS = 1.5  # The longest that a signal waits for the first reading.
AGAIN_SECONDS = 0.5
STUCK_SECONDS = 5.0  # A helper that has outlived its sweep by this much is stuck in the driver.
IDLE_MIB = 64  # An idle GPU's figure is small, but not 0. No context is this small.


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
    sizes = [size for pid, size in gpu.blamed if is_running(pid)]
    if gpu.used_mib is None or gpu.unified or None in sizes:
        return None
    return max(0, gpu.used_mib - sum(filter(None, sizes)))


def may_pin(devices: Collection[str], gpu: int | None) -> bool:
    """nvidiactl or nvidia-uvm alone can pin memory, and does not say on which GPU."""
    numbers = gpu_numbers(set(devices))
    return gpu in numbers if numbers else any(name.startswith("nvidia") for name in devices)


class Meter:
    def __init__(self, claims: Claims, notice: Callable[[str], None]) -> None:
        self._claims, self._notice = claims, notice
        self._session: Nvml | None = None
        self._opened: float | None = None
        self._read_at = 0.0
        self._once_pinned = False
        self.latest: list[Gpu] = []
        self.as_of = 0.0  # The latest reading is no older than this.

    def open(self) -> None:
        if self._opened is not None:
            return
        self._opened = proc.now()
        for pid, claim in self._claims.living(HELPER).items():
            if not proc.is_alive(*claim.sweeper) and claim.time + STUCK_SECONDS < self._opened:
                return self._notice(f"NVML is not asked, because pid {pid} is still stuck in it")
        try:
            self._session = Nvml()
        except OSError as error:
            return self._notice(f"NVML is not asked: {error}")
        if helper := proc.stat(self._session.pid):
            self._claims.take((self._session.pid, helper.start), HELPER)

    def first(self) -> list[Gpu]:
        """The latest reading, waiting a little if there is none yet."""
        self.open()
        return self.latest or self.read((self._opened or 0) + FIRST_SECONDS - proc.now())

    def read(self, seconds: float) -> list[Gpu]:
        self.open()
        try:
            if self._session and self._session.is_asked and self.latest:  # That answer would be an old one.
                self._session.read(seconds)
            self.latest = self._session.read(seconds) if self._session else []
            self.as_of = self._session.asked_at if self._session else 0.0
        except Unavailable as error:
            if not error.is_absent:
                self._notice(f"GPU memory is unknown: {error}")
            self.close()
        self._read_at = proc.now()
        return self.latest

    def facts(self, snapshot: Snapshot) -> dict[str, object]:
        """What the latest reading says of who pins memory."""
        if self._session and self._session.is_ready():
            self.latest = []
            self.read(FIRST_SECONDS)
        elif self._session and snapshot.now > self._read_at + AGAIN_SECONDS:
            self._session.ask()
        if not self.latest:
            return {}
        held = {gpu for process in snapshot.suspects.values() for gpu in gpu_numbers(process.devices)}
        idle = {gpu.minor for gpu in self.latest if (mib := unexplained_mib(gpu)) is not None and mib <= IDLE_MIB}
        pinned = frozenset({*held, *(gpu.minor for gpu in self.latest)} - idle)
        blamed = frozenset(pid for gpu in self.latest for pid, _ in gpu.blamed)
        holders = (process for process in snapshot.suspects.values() if process.devices)
        self._once_pinned |= any(p.pid in blamed or any(may_pin(p.devices, gpu) for gpu in pinned) for p in holders)
        return {"pinned": pinned, "blamed": blamed, "once_pinned": self._once_pinned}

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session, self.latest = None, []
