"""One GPU's memory through NVML, as a change from what was in use before the leak."""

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
        elif gpu.unified:
            self.problem = "this GPU's memory is the system's, so no figure proves a release"
        else:
            self.problem = gpu.problem
        return None if self.problem else gpu
