"""Whether this driver shows the signs by which `ReapAt=rank` tells a dead rank's workers from a live trainer."""

from __future__ import annotations

from gpuleash.model import Process
from gpuleash.node.nvml import Gpu


class Signs:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._has_nvml = False
        self._unsafe: list[str] = []
        self._useless: list[str] = []

    def of_living(self, ranks: list[Process], workers: list[Process]) -> None:
        shown = bool(ranks) and all(rank.has_context and not rank.unseen for rank in ranks)
        self._note("a process with a context shows it, by a nvidia-uvm mapping or CUDA's threads", shown, self._unsafe)
        for claim, holds in (
            ("a worker shows as forked", all(worker.forked for worker in workers)),
            ("a worker keeps a nvidia-uvm fd", all("nvidia-uvm" in worker.devices for worker in workers)),
            ("a worker shows no context", not any(worker.has_context for worker in workers)),
        ):
            self._note(claim, bool(workers) and holds, self._useless)

    def of_nvml(self, gpu: Gpu | None, workers: list[int], monitors: list[Process]) -> None:
        """`monitors` have used NVML alone, as nvidia-smi does."""
        self._has_nvml = gpu is not None
        if gpu:
            self._note("NVML lists no worker", not any(pid in workers for pid, _ in gpu.blamed), self._useless)
            apart = not any("nvidia-uvm" in monitor.devices for monitor in monitors)
            self._note("NVML alone opens no nvidia-uvm", apart, self._unsafe)

    def verdict(self) -> str:
        if self._unsafe:
            return f"NOT SAFE with this driver. Do not use it, as it is not true that {self._unsafe[0]}"
        if not self._has_nvml:
            return "not proven, because the signs that need NVML could not be checked"
        if self._useless:
            return f"safe with this driver, but it would end nothing, as it is not true that {self._useless[0]}"
        return "safe with this driver"

    def _note(self, claim: str, holds: bool, failures: list[str]) -> None:
        self.lines.append(f"{'yes' if holds else 'NO '} {claim}")
        failures += [] if holds else [claim]
