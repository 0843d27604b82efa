"""What NVML says of each GPU. Any call into it can hang for good, so all of them run in a child."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuleash.node import proc
from gpuleash.node.child import Child, NoAnswer

MIB = 1 << 20
OTHER_LISTS = ("Graphics", "MPSCompute")  # Some GPUs and drivers have only the list of compute processes.
NOT_SUPPORTED, NOT_FOUND, LIBRARY_NOT_FOUND = 3, 6, 12
LATE = "NVML did not answer in time"
EXPLANATIONS = {
    4: "NVML denies this user access",
    9: "the NVIDIA driver is not loaded",
    LIBRARY_NOT_FOUND: "libnvidia-ml.so.1 is not installed",
    13: "the NVIDIA driver is too old for this call",
    15: "the GPU has fallen off the bus",
    16: "the GPU needs a reset",
    18: "libnvidia-ml and the loaded driver are of different versions. Reload the driver, or reboot",
}


class Unavailable(Exception):
    """NVML says nothing. The message says why."""

    @property
    def is_absent(self) -> bool:
        return str(self) == EXPLANATIONS[LIBRARY_NOT_FOUND]


class Gpu(NamedTuple):
    minor: int | None  # The N of /dev/nvidiaN. NVML's own index need not match it. None if it cannot be read.
    uuid: str = ""
    name: str = ""
    used_mib: int | None = None  # Without the driver's reservation.
    total_mib: int | None = None
    blamed: tuple[tuple[int, int | None], ...] = ()  # Pid and MiB. The pid may be dead, or another's by now.
    has_list: bool = False  # Without it, an empty `blamed` says nothing.
    mig: bool = False
    unified: bool = False  # Its memory is the system's, so no figure proves a leak or a release.
    problem: str = ""
    smi_index: int | None = None  # The number that nvidia-smi shows.


class Nvml:
    """One session. The first reading starts at once, beside whatever the caller does next."""

    def __init__(self) -> None:
        self._child = Child(_Library().read)
        self.pid, self.is_asked, self.asked_at = self._child.pid, False, 0.0
        os.setpgid(self.pid, self.pid)  # slurmd kills a finished script's process group, and its sweep may go on.
        self.ask()

    def ask(self) -> None:
        """Start a reading, unless one is under way."""
        if not self.is_asked:
            self.asked_at = proc.now()
            self._child.ask()
        self.is_asked = True

    def is_ready(self, within: float = 0) -> bool:
        return self.is_asked and self._child.has_answered(within)

    def read(self, seconds: float) -> list[Gpu]:
        self.ask()
        self.is_asked = False
        try:
            rows = self._child.answer(seconds)
        except TimeoutError:
            self.is_asked = True
            raise Unavailable(LATE) from None
        except NoAnswer as error:
            raise Unavailable(str(error)) from None
        return [gpu._replace(blamed=tuple((pid, mib) for pid, mib in gpu.blamed)) for gpu in map(Gpu._make, rows)]

    def close(self) -> None:
        self._child.close()


def read_once(seconds: float) -> list[Gpu]:
    with contextlib.closing(Nvml()) as session:
        return session.read(seconds)


def _explain(error: Exception) -> str:
    return EXPLANATIONS.get(getattr(error, "value", 0)) or f"NVML failed: {error}"


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


class _Library:
    """The child's side. The binding raises more than NVMLError, so errors are caught broadly."""

    _api: Any = None

    def read(self, question: None) -> list[Gpu]:
        try:
            if self._api is None:
                api = importlib.import_module("pynvml")
                api.nvmlInit()
                self._api = api
            count = self._api.nvmlDeviceGetCount()
        except ImportError:
            raise Unavailable("the Python package nvidia-ml-py is not installed") from None
        except Exception as error:
            raise Unavailable(_explain(error)) from None
        return [self._gpu(index)._replace(smi_index=index) for index in range(count)]

    def _gpu(self, index: int) -> Gpu:
        api, gpu = self._api, Gpu(None)
        try:  # The count includes GPUs whose handle then fails.
            handle = api.nvmlDeviceGetHandleByIndex(index)
            gpu = Gpu(api.nvmlDeviceGetMinorNumber(handle))
            gpu = gpu._replace(uuid=_text(api.nvmlDeviceGetUUID(handle)), name=_text(api.nvmlDeviceGetName(handle)))
            gpu = gpu._replace(mig=bool(self._optional("nvmlDeviceGetMigMode", handle, default=[0])[0]))
            # With MIG, only a privileged caller gets figures from the parent.
            parts = list(self._instances(handle)) if gpu.mig else [handle]
            with contextlib.suppress(Exception):
                gpu = gpu._replace(blamed=tuple(self._blamed(parts).items()), has_list=True)
            memory = [api.nvmlDeviceGetMemoryInfo(part, version=api.nvmlMemory_v2) for part in parts]
        except Exception as error:
            if gpu.name and getattr(error, "value", 0) == NOT_SUPPORTED:  # An integrated part.
                return gpu._replace(unified=True)
            return gpu._replace(problem=_explain(error))
        return gpu._replace(
            used_mib=sum(part.used for part in memory) // MIB,
            total_mib=sum(part.total for part in memory) // MIB,
            unified=self._optional("nvmlDeviceGetNumaNodeId", handle, default=None) is not None,
        )

    def _optional(self, function: str, handle: object, default: object) -> Any:
        """For calls that some GPUs, drivers or releases of the binding lack."""
        try:
            return getattr(self._api, function)(handle)
        except Exception:
            return default

    def _instances(self, handle: object) -> Iterator[object]:
        for slot in range(self._api.nvmlDeviceGetMaxMigDeviceCount(handle)):
            try:
                yield self._api.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            except self._api.NVMLError as error:
                if error.value != NOT_FOUND:
                    raise

    def _blamed(self, parts: list[object]) -> dict[int, int | None]:
        blamed: dict[int, int | None] = {}
        for part in parts:
            lists = [self._api.nvmlDeviceGetComputeRunningProcesses(part)]
            lists += [self._optional(f"nvmlDeviceGet{kind}RunningProcesses", part, []) for kind in OTHER_LISTS]
            for pid, size in {entry.pid: entry.usedGpuMemory for entries in lists for entry in entries}.items():
                blamed[pid] = blamed.get(pid) if size is None else (blamed.get(pid) or 0) + size // MIB
        return blamed
