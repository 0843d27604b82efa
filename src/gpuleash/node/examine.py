"""The close look at suspects. Any read here can block for ever, so each is made in a thread that can be abandoned."""

from __future__ import annotations

import os
import time

from gpuleash.model import Key, Process, device_set, gpu_numbers
from gpuleash.node import blocked, deadline, fds, privilege, proc, script
from gpuleash.node.gpus import Devices
from gpuleash.node.proc import GONE
from gpuleash.text import decode

TYPE_CHECKING = False  # A clean hook imports this if any user is logged in.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

MOST_ENVIRON_BYTES = 8 << 20  # Above the most that exec accepts.
HANG_SECONDS = 3.0  # With no progress in reading one process.
LOOK_SECONDS = 30.0  # A user can open fds without end. After this long, large processes are left to the next look.
CATCH_UP_SECONDS = 2.0  # The same, for a look that follows such a one.
HANGS = "reading it hangs"
TOO_LARGE = "there was no time to read all its fds and mappings"


def parse_environ(raw: bytes) -> dict[str, object]:
    def value(name: bytes) -> bytes:
        at = raw.find(b"\0" + name + b"=")
        return raw[at + len(name) + 2 : at + 4096].partition(b"\0")[0] if at >= 0 else b""

    def number(digits: bytes) -> int | None:
        return int(digits) if digits.isdigit() and len(digits) <= 10 and 0 < int(digits) < 1 << 32 else None

    raw = b"\0" + raw
    return {
        "job": number(value(b"SLURM_JOB_ID")),
        "job_uid": number(value(b"SLURM_JOB_UID")),
        "restarts": number(value(b"SLURM_RESTART_COUNT")) or 0,
        "cluster": decode(value(b"SLURM_CLUSTER_NAME")) or None,
        "gpus": decode(value(b"SLURM_JOB_GPUS") or value(b"SLURM_STEP_GPUS")),
    }


def parse_cgroup(raw: bytes) -> str:
    """Returns `job_15` for `0::/system.slice/slurmstepd.scope/job_15/step_extern/user/task_0`, or "" outside a job."""
    above, in_a_step, _ = raw.partition(b"/step_")
    return decode(above.rpartition(b"/")[2]) if in_a_step else ""


class Examiner:
    """It remembers each look, because a process that has not run since cannot have changed."""

    def __init__(self, globs: tuple[str, ...] = ()) -> None:
        self._devices = Devices(globs)
        self.device_names = frozenset(self._devices.files)
        self._last: dict[Key, Process] = {}
        self._readings: dict[int, _Reading] = {}
        self._wedged: set[int] = set()
        self._put_off: list[int] = []  # Those that the last look had no time for.

    def examine(
        self,
        processes: Iterable[Process],
        wants_environ: Callable[[Process], bool] = lambda process: False,
        live_jobs: frozenset[int] = frozenset(),
    ) -> dict[int, Process]:
        """Those that have ended meanwhile are left out. The fds of an unmarked process of `live_jobs` stay unread."""
        found = {process.pid: process for process in processes}
        time_is_up = time.monotonic() + (CATCH_UP_SECONDS if self._put_off else LOOK_SECONDS)
        readings = {pid: _Reading(p, self._devices, time_is_up, wants_environ(p)) for pid, p in found.items()}
        earlier, wedged = self._readings, self._wedged

        # The one that used up the last look's time comes last.
        place = {pid: len(self._put_off) - at for at, pid in enumerate(self._put_off)}
        order = sorted(found, key=lambda pid: place.get(pid, 0))
        stuck = deadline.each(
            lambda pid: readings[pid].run(earlier.get(pid), pid in wedged, live_jobs), order, HANG_SECONDS
        )
        self._readings, self._wedged = readings, wedged.intersection(found).union(stuck)
        examined = {pid: p.but(**readings[pid].facts) for pid, p in found.items()}
        examined |= {pid: examined[pid].but(unseen=HANGS) for pid in stuck}
        self._put_off = [pid for pid in order if examined[pid].unseen == TOO_LARGE]
        examined = {pid: p for pid, p in examined.items() if p.start is not None or p.unseen}
        # One copy of a process that has not changed, however many snapshots have it.
        examined = {pid: self._last[p.key] if self._last.get(p.key) == p else p for pid, p in examined.items()}
        self._last = {p.key: p for p in examined.values()}
        return examined


class _Reading:
    """One look at one process. It fills in `facts`, the safest reads first."""

    def __init__(self, process: Process, devices: Devices, time_is_up: float, environ: bool) -> None:
        self._process, self._devices, self._wants_environ = process, devices, environ
        self._pace = deadline.Pace(time_is_up)
        self.facts: dict[str, object] = {}
        self._complete = False  # All was read, so a later look can build on this one.
        self._mapped: set[str] | None = None  # Devices.
        self._address_space = 0

    def run(self, earlier: _Reading | None, wedged: bool, live_jobs: frozenset[int]) -> None:
        if wedged and earlier and earlier.facts.get("start") is None:  # Even its start time could not be read.
            return self.facts.update(unseen=HANGS)
        try:
            # Reads through the folder fail once the process is gone, so all of this is about one process, even if the
            # pid has been reused since the scan.
            self._folder = os.open(f"/proc/{self._process.pid}", os.O_RDONLY | os.O_DIRECTORY)
            try:
                self._read_all(earlier, wedged, live_jobs)
            finally:
                os.close(self._folder)
        except GONE:
            self.facts.update(start=None, unseen="")
        except deadline.TimeIsUp:
            self.facts["unseen"] = TOO_LARGE
        except (OSError, ValueError) as error:
            self.facts["unseen"] = str(error)

    def _read_all(self, earlier: _Reading | None, wedged: bool, live_jobs: frozenset[int]) -> None:
        process, facts = self._process, self.facts
        found, cpu = proc.Stat(self._read("stat")), proc.cpu_used(process.pid) or 0.0
        status = proc.parse_status(process.pid, self._read("status"))
        if earlier and earlier.facts.get("start") != found.start:
            earlier = None
        if found.dead or not (earlier or self._is_as_scanned(status)):
            raise ProcessLookupError
        facts.update(start=found.start, name=found.name, session=found.session, terminal=found.terminal, cpu=cpu)
        facts.update(forked=bool(found.flags & proc.PF_FORKNOEXEC), wakes=status.wakes)
        facts.update(handles_term=status.handles_term, stack=found.stack)
        self._address_space = found.address_space
        if wedged and earlier:
            return facts.update(earlier.facts | facts | {"unseen": HANGS})
        if earlier and not (found.state == "S" and self._can_build_on(earlier)):
            earlier = None
        if earlier and not self._has_run_since(earlier):
            self._complete, self._mapped = True, earlier._mapped
            return facts.update(earlier.facts | facts)
        try:
            self._read_private(earlier, live_jobs)
        except PermissionError:
            if not privilege.as_owner(process.pid, lambda: self._read_private(earlier, live_jobs)):
                facts["unseen"] = "permission denied"
        # An exiting process drops its memory first, after which /proc shows nothing of it, or denies it.
        # If it began to during this look, the fds that were read are only some of those it had.
        if self._is_exiting():
            self._complete = False
            facts.update(exiting=True, unseen="")

    def _is_exiting(self) -> bool:
        if not proc.Stat(self._read("stat")).flags & proc.PF_EXITING:
            return False
        return all(each.flags & proc.PF_EXITING for each in self._threads().values())

    def _can_build_on(self, earlier: _Reading) -> bool:
        """Returns whether that look read all that this one wants, and the main thread has slept ever since."""
        slept = self.facts["wakes"] is not None and self.facts["wakes"] == earlier.facts["wakes"]
        return slept and earlier._complete and earlier._wants_environ == self._wants_environ

    def _has_run_since(self, earlier: _Reading) -> bool:
        return bool(
            self.facts["cpu"] != earlier.facts["cpu"] or earlier.facts["running"] or earlier.facts["waits_for_work"]
        )

    def _read(self, name: str) -> bytes:
        if (raw := proc.read(name, self._folder)) is None:
            raise ProcessLookupError
        return raw

    def _is_as_scanned(self, status: Process) -> bool:
        mark = proc.parse_mark(proc.read("limits", self._folder) or b"")  # gVisor may lack the file.
        return (status.gid, mark) == (self._process.gid, self._process.mark)

    def _threads(self) -> dict[str, proc.Stat]:
        """Those that have not ended. A first thread that has shows nothing of the process, and the others all."""
        directory = os.open("task", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._folder)
        try:
            raws = [(name, proc.read(f"task/{name}/stat", self._folder)) for name in self._pace(os.listdir(directory))]
        finally:
            os.close(directory)
        return {name: each for name, raw in raws if raw and (each := proc.Stat(raw)).state not in "ZX"}

    def _read_private(self, earlier: _Reading | None, live_jobs: frozenset[int]) -> None:
        """What needs ptrace rights. Since `earlier`, only helper threads have run."""
        facts, threads = self.facts, self._threads()
        states = {each.state for each in threads.values()}
        facts.update(running="R" in states, waits_for_work=not states.isdisjoint("DI"), threads=len(threads))
        for thread in threads:
            try:
                program = os.readlink(f"task/{thread}/exe", dir_fd=self._folder).removesuffix(" (deleted)")
                break
            except GONE:
                continue
        else:
            return
        facts["program"] = program
        if self._wants_environ and not self._process.mark:
            self._read_environ(thread)
            facts["cgroup"] = parse_cgroup(proc.read("cgroup", self._folder) or b"")
            if facts["job"] in live_jobs:
                facts["script"] = script.of(program, self._folder, thread)
                return
        self._read_activity(threads, self._read_fds(thread))
        # From here on it is the process's memory that is read, which waits for a lock that a driver may hold.
        self._read_maps(thread, threads, earlier)
        if self._wants_environ and self._process.mark:
            self._read_environ(thread)
        facts["script"] = earlier.facts["script"] if earlier else script.of(program, self._folder, thread)
        self._complete = True

    def _read_fds(self, thread: str) -> fds.Table:
        table = fds.Table()
        try:
            table.read(self._folder, thread, self._devices, self._pace)
        finally:
            self.facts.update(devices=table.devices, sockets=frozenset(table.sockets))
            self.facts.update(reads=frozenset(table.reads.values()), writes=frozenset(table.writes.values()))
        return table

    def _read_maps(self, thread: str, threads: dict[str, proc.Stat], earlier: _Reading | None) -> None:
        """A fork inherits neither the mapping of nvidia-uvm nor CUDA's threads."""
        so_far = self._so_far()
        opened = so_far.devices
        if so_far.blocked_writing and len(threads) == 1 and gpu_numbers(opened):
            return  # A context needs threads, so the mappings of a lone blocked fork would add nothing.
        self.facts["has_context"] = "nvidia-uvm" in opened  # In case its maps hang.
        if earlier and earlier._mapped is not None and earlier._address_space == self._address_space:
            self._mapped = earlier._mapped
        else:
            self._mapped = self._devices.in_maps(self._folder, thread, self._pace)
        named = any(each.name.startswith("cuda") for name, each in threads.items() if int(name) != self._process.pid)
        self.facts["has_context"] = "nvidia-uvm" in self._mapped or (named and "nvidia-uvm" in opened)
        self.facts["devices"] = device_set(opened, self._mapped)

    def _so_far(self) -> Process:
        return self._process.but(**self.facts)

    def _read_environ(self, thread: str) -> None:
        with open(os.open(f"task/{thread}/environ", os.O_RDONLY, dir_fd=self._folder), "rb") as file:
            raw = file.read(MOST_ENVIRON_BYTES + 1)
        if len(raw) > MOST_ENVIRON_BYTES:
            raise ValueError(f"it has more than {MOST_ENVIRON_BYTES >> 20} MiB of environment")
        self.facts.update(parse_environ(raw))

    def _read_activity(self, threads: dict[str, proc.Stat], table: fds.Table) -> None:
        try:
            written = (proc.read("io", self._folder) or b"").partition(b"wchar:")[2].split()
        except PermissionError:
            written = []
        self.facts["written"] = int(written[0]) if written else 0
        sleepers = [name for name, each in threads.items() if each.state == "S"]
        waits = {int(name): blocked.Wait(self._folder, name, table) for name in self._pace(sleepers)}
        kinds, main = {wait.kind for wait in waits.values()}, waits.get(self._process.pid)
        self.facts.update(
            blocked_writing=frozenset(pipe for wait in waits.values() for pipe in wait.writing),
            blocked_reading=frozenset(pipe for wait in waits.values() for pipe in wait.reading),
            waits_for_lock=blocked.LOCK in kinds,
            main_is_blocked=main is not None and main.kind in (blocked.READ, blocked.WRITE, blocked.LOCK),
            sleeps=blocked.SLEEP in kinds,
            waits_for_work=self.facts["waits_for_work"] or blocked.WORK in kinds,
            rests=kinds.isdisjoint((blocked.WORK, blocked.UNKNOWN)),
        )
