"""The close look at suspects. Any read here can block for ever, so each is made in a thread that can be abandoned."""

from __future__ import annotations

import os
import stat

from gpuleash.model import Key, Process, Trace
from gpuleash.node import deadline, privilege, proc
from gpuleash.node.gpus import MOST_FDS, Devices, Holdings, TooMuch
from gpuleash.node.proc import GONE
from gpuleash.text import decode

TYPE_CHECKING = False  # A clean hook imports this if any user is logged in.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

MOST_ENVIRON_BYTES = 8 << 20  # Above the most that exec accepts.
READ_SECONDS = 3.0  # For all the reads of one process.
HANGS = "reading it hangs"
OPEN_FILES = ("program", "devices", "has_context", "sockets", "reads", "writes", "jammed", "queued", "unseen")
ENVIRONMENT = ("job", "job_uid", "cluster", "gpus")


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
        "cluster": decode(value(b"SLURM_CLUSTER_NAME")) or None,
        "gpus": decode(value(b"SLURM_JOB_GPUS") or value(b"SLURM_STEP_GPUS")),
    }


class Examiner:
    """It remembers each look, because a process that has not run since cannot have changed."""

    def __init__(self, globs: tuple[str, ...] = ()) -> None:
        self._devices = Devices(globs)
        self._last: dict[Key, Process] = {}
        self._wedged: set[int] = set()
        self.traces: dict[Key, Trace] = {}

    def examine(
        self,
        processes: Iterable[Process],
        wants_environ: Callable[[Process], bool] = lambda process: False,
        live_jobs: frozenset[int] = frozenset(),
    ) -> dict[int, Process]:
        """Those that have ended meanwhile are left out. The fds of an unmarked process of `live_jobs` stay unread."""
        found = {process.pid: process for process in processes}
        learnt: dict[int, dict[str, object]] = {pid: {} for pid in found}

        def look(pid: int) -> None:
            facts, reading = (
                learnt[pid],
                _Reading(found[pid], self._devices, learnt[pid], self._last, pid in self._wedged),
            )
            try:
                reading.run(wants_environ(found[pid]), live_jobs)
            except GONE:
                facts.update(start=None, unseen="")
            except TooMuch as limit:
                facts["unseen"] = f"it has {limit}"
            except (OSError, ValueError) as error:
                facts["unseen"] = str(error)

        stuck = deadline.each(look, list(found), READ_SECONDS)
        self._wedged = self._wedged.intersection(found).union(stuck)
        examined = {pid: p.but(**learnt[pid] | ({"unseen": HANGS} if pid in stuck else {})) for pid, p in found.items()}
        examined = {pid: p for pid, p in examined.items() if p.start is not None or p.unseen}
        # One copy of a process that has not changed, however many snapshots have it.
        examined = {pid: self._last[p.key] if self._last.get(p.key) == p else p for pid, p in examined.items()}
        self._last, now = {p.key: p for p in examined.values()}, proc.now()
        # A look can miss a process that is being adopted, so a trace stays for as long as its pid does.
        missed = {key: self.traces[key] for key in self.traces.keys() - self._last if os.path.exists(f"/proc/{key[0]}")}
        self.traces = missed | {key: Trace.after(self.traces.get(key), p, now) for key, p in self._last.items()}
        return examined

    def skim(self, processes: dict[int, Process]) -> dict[int, Process]:
        """For processes whose start time is known: read nothing more of them."""
        self.traces = {p.key: self.traces.get(p.key) or Trace.after(None, p, proc.now()) for p in processes.values()}
        return processes


class _Reading:
    """Fills in `facts`, the safest reads first."""

    def __init__(
        self, process: Process, devices: Devices, facts: dict[str, object], last: dict[Key, Process], wedged: bool
    ) -> None:
        self._process, self._devices, self._facts, self._last, self._wedged = process, devices, facts, last, wedged

    def run(self, environ: bool, live_jobs: frozenset[int]) -> None:
        process, facts = self._process, self._facts
        if self._wedged and (process.pid, 0) in self._last:  # Even its start time could not be read.
            return facts.update(unseen=HANGS)
        # Reads through the folder fail once the process is gone, so all of this is about one process, even if the
        # pid has been reused since the scan.
        self._folder = os.open(f"/proc/{process.pid}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            found, cpu = proc.Stat(self._read("stat")), proc.cpu_used(process.pid) or 0.0
            before = self._last.get((process.pid, found.start))
            if found.dead or not (before or self._is_as_scanned()):
                raise ProcessLookupError
            facts.update(start=found.start, name=found.name, session=found.session, terminal=found.terminal, cpu=cpu)
            facts.update(forked=bool(found.flags & proc.PF_FORKNOEXEC))
            if self._wedged and before:
                return facts.update({field: getattr(before, field) for field in OPEN_FILES + ENVIRONMENT})
            if before and before.cpu == cpu and found.state == "S" and not (before.running or before.on_disk):
                kept = (*OPEN_FILES, *ENVIRONMENT, "written", "exiting")
                return facts.update({field: getattr(before, field) for field in kept})
            try:
                self._read_private(environ, live_jobs)
            except PermissionError:
                if not privilege.as_owner(process.pid, lambda: self._read_private(environ, live_jobs)):
                    facts["unseen"] = "permission denied"
            # An exiting process drops its memory first, after which /proc shows nothing of it, or denies it.
            if not facts.get("devices") and all(each.flags & proc.PF_EXITING for _, each in self._threads()):
                facts.update(exiting=True, unseen="")
        finally:
            os.close(self._folder)

    def _read(self, name: str) -> bytes:
        if (raw := proc.read(name, self._folder)) is None:
            raise ProcessLookupError
        return raw

    def _is_as_scanned(self) -> bool:
        again = proc.parse_status(self._process.pid, self._read("status"), proc.parse_mark(self._read("limits")))
        return (again.gid, again.mark) == (self._process.gid, self._process.mark)

    def _threads(self) -> list[tuple[str, proc.Stat]]:
        """Those that have not ended. A first thread that has shows nothing of the process, and the others all."""
        directory = os.open("task", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._folder)
        try:
            raws = [(name, proc.read(f"task/{name}/stat", self._folder)) for name in os.listdir(directory)]
        finally:
            os.close(directory)
        return [(name, each) for name, raw in raws if raw and (each := proc.Stat(raw)).state not in "ZX"]

    def _read_private(self, environ: bool, live_jobs: frozenset[int]) -> None:
        """What needs ptrace rights."""
        facts, folder, threads = self._facts, self._folder, self._threads()
        states = {each.state for _, each in threads}
        facts.update(running="R" in states, on_disk="D" in states)
        for thread, _ in threads:
            try:
                facts["program"] = os.readlink(f"task/{thread}/exe", dir_fd=folder).removesuffix(" (deleted)")
                break
            except GONE:
                continue
        else:
            return
        if environ and not self._process.mark:
            self._read_environ(thread)
            if facts["job"] in live_jobs:
                return
        held, allowance = Holdings(), MOST_FDS
        try:
            for other, _ in threads:  # A thread can have an fd table of its own.
                try:
                    allowance -= self._devices.in_fds(folder, other, held, allowance)
                except GONE:
                    continue
                if held.devices:
                    break
            if not held.devices:
                held.devices = self._devices.in_maps(folder, thread)
            elif "nvidia-uvm" in held.devices:  # A fork inherits neither that mapping nor CUDA's threads.
                named = any(each.name.startswith("cuda") for name, each in threads if int(name) != self._process.pid)
                facts.update(devices=frozenset(held.devices), has_context=True)  # In case its maps hang.
                facts["has_context"] = named or "nvidia-uvm" in self._devices.in_maps(folder, thread)
        finally:
            facts.update(devices=frozenset(held.devices), sockets=frozenset(held.sockets))
        self._read_activity(held, [name for name, each in threads if each.state == "S"])
        if environ and self._process.mark:
            self._read_environ(thread)

    def _read_environ(self, thread: str) -> None:
        with open(os.open(f"task/{thread}/environ", os.O_RDONLY, dir_fd=self._folder), "rb") as file:
            raw = file.read(MOST_ENVIRON_BYTES + 1)
        if len(raw) > MOST_ENVIRON_BYTES:
            raise TooMuch(f"more than {MOST_ENVIRON_BYTES >> 20} MiB of environment")
        self._facts.update(parse_environ(raw))

    def _read_activity(self, held: Holdings, sleepers: list[str]) -> None:
        reads = frozenset(inode for inode, mode in held.pipes.values() if mode & stat.S_IRUSR)
        writes = frozenset(inode for inode, mode in held.pipes.values() if mode & stat.S_IWUSR)
        self._facts.update(reads=reads, writes=writes)
        try:
            self._facts["written"] = int((proc.read("io", self._folder) or b"0 0 0 0").split()[3])
            for thread in sleepers if reads & writes and self._facts["forked"] else ():
                where = proc.read(f"task/{thread}/wchan", self._folder) or b""
                if b"pipe" in where or b"futex" in where:
                    self._facts["queued"] = True
                if b"pipe_write" in where:  # `1 0x5 0x7f...`: the call's number, and then the fd.
                    fd = int((proc.read(f"task/{thread}/syscall", self._folder) or b"0 -1").split()[1], 16)
                    self._facts["jammed"] = self._facts.get("jammed") or held.pipes.get(str(fd), (0, 0))[0] in reads
        except (PermissionError, IndexError):  # These only ever hurry a process.
            pass
