"""One GPU's list of pids and its memory through NVML, as a change from what they were before the leak."""

from __future__ import annotations

import time

from gpuleash.node import gpu_memory
from gpuleash.node.nvml import Gpu, Nvml, Unavailable


class Gauge:
    """Make it before CUDA starts. Once `problem` says why there is no figure, NVML is asked no more."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._session = Nvml()
        self.pid = self._session.pid
        self._at_first: list[Gpu] = []
        self.idle = Gpu(None)
        self.problem = ""

    def start(self) -> float:
        """Take the first reading, and return how long it took."""
        began = time.monotonic()
        self._at_first = self._read()
        return time.monotonic() - began

    def follow(self, uuid: str) -> None:
        self.idle = self._pick(self._at_first, uuid) or Gpu(None)

    def read(self) -> Gpu | None:
        return self._pick(self._read(), self.idle.uuid)

    def pinned_mib(self, gpu: Gpu) -> int:
        """What no running process accounts for, so that others may use the GPU meanwhile."""
        return (gpu_memory.unexplained_mib(gpu) or 0) - (gpu_memory.unexplained_mib(self.idle) or 0)

    def lists_a_dead_pid(self, gpu: Gpu) -> bool:
        """Returns whether NVML lists a pid that is not running, and that it did not list at first.

        The hooks go by that.
        """
        return bool(set(gpu_memory.dead_pids(gpu)) - {pid for pid, _ in self.idle.blamed})

    def is_pinned(self, gpu: Gpu, mib: int) -> bool:
        """Returns whether a leak of that size shows.

        Where the GPU's memory is the system's, only the list can show it.
        """
        return self.lists_a_dead_pid(gpu) if gpu.unified else self.pinned_mib(gpu) >= mib // 2

    def what_stays(self, gpu: Gpu) -> str:
        return "NVML still lists the dead rank" if gpu.unified else f"{self.pinned_mib(gpu)} MiB are still in use"

    def close(self) -> None:
        self._session.close()

    def _read(self) -> list[Gpu]:
        try:
            return [] if self.problem else self._session.read(self._seconds)
        except Unavailable as error:
            self.problem = str(error)
            return []

    def _pick(self, gpus: list[Gpu], uuid: str) -> Gpu | None:
        if self.problem:
            return None
        gpu = next((gpu for gpu in gpus if gpu.uuid == uuid), None)
        if gpu is None:  # One that NVML cannot read has no UUID.
            self.problem = next((other.problem for other in gpus if not other.uuid), "") or f"NVML does not list {uuid}"
        elif gpu.unified and not gpu.has_list:
            self.problem = "this GPU's memory is the system's, and NVML has no list of its processes"
        else:
            self.problem = gpu.problem
        return None if self.problem else gpu
