"""What NVML's list of pids says of this node's processes.

NVML lists whoever made a context, for as long as any fork keeps it. So a listed pid may be dead, may have been reused,
or may be a pid of the host that means nothing in this container.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpuleash.model import GpuMemory, Key, Process, Snapshot, gpu_numbers
from gpuleash.node import proc
from gpuleash.node.examine import Examiner
from gpuleash.node.gpu_memory import may_pin
from gpuleash.node.nvml import Gpu


class Listed:
    def __init__(self) -> None:
        self._holders: dict[Key, Process] = {}  # Running jobs' ranks are read once, and not at every scan.

    def memory(self, reading: Sequence[Gpu], snapshot: Snapshot) -> GpuMemory | None:
        """Returns None if there is no reading."""
        if not reading:
            return None
        lists = {gpu.minor: gpu.blamed for gpu in reading if gpu.minor is not None and gpu.has_list}
        here = self._processes({pid for blamed in lists.values() for pid, _ in blamed}, snapshot)
        unread = frozenset(gpu_numbers(snapshot.devices)) - lists.keys()
        return _compared([(gpu, pid) for gpu, blamed in lists.items() for pid, _ in blamed], here).but(unread=unread)

    def _processes(self, pids: set[int], snapshot: Snapshot) -> dict[int, Process]:
        """Returns those of the pids that are a process here."""
        self._holders = {key: each for key, each in self._holders.items() if _runs_on(key)}
        found = {
            each.pid: each for each in filter(_is_settled, (*self._holders.values(), *snapshot.processes.values()))
        }
        if new := list(filter(None, map(_process, pids - found.keys()))):
            examined = Examiner(snapshot.settings.devices).examine(new)
            self._holders |= {each.key: each for each in filter(_is_settled, examined.values())}
            found |= examined
        return found


def _compared(entries: list[tuple[int, int]], here: dict[int, Process]) -> GpuMemory:
    """Each of the entries is a GPU, and a pid that NVML lists there."""
    listed, unexplained = dict[int, frozenset[int]](), set()
    for gpu, pid in entries:
        is_a_live_holder = pid in here and _may_hold(here[pid], gpu)
        if is_a_live_holder or (pid in here and here[pid].exiting):
            listed[pid] = listed.get(pid, frozenset()) | {gpu}
        if not is_a_live_holder:
            unexplained.add(gpu)
    return GpuMemory(listed=listed, unexplained=frozenset(unexplained))


def _is_settled(process: Process) -> bool:
    """One that shows no GPU is read again: it may have opened one since, or its fds may have gone unread."""
    return bool(process.devices or process.exiting or process.unseen)


def _may_hold(process: Process, gpu: int) -> bool:
    return bool(process.unseen) or may_pin(process.devices, gpu)


def _runs_on(key: Key) -> bool:
    try:
        stat = proc.stat(key[0])
    except PermissionError:
        return False
    return stat is not None and stat.start == key[1] and not stat.flags & proc.PF_EXITING


def _process(pid: int) -> Process | None:
    try:
        process = proc.process(pid, proc.mark_of(pid) or 0)
    except PermissionError:  # Under hidepid=1. Examining it says so.
        return Process(pid=pid, ppid=0, uid=proc.UNKNOWN_ID, name="")
    return None if process is None or process.is_thread else process
