"""Killing an MPS client with work on the GPU can wreck the server's other clients, so its daemon is told first."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence

from gpuleash.model import Process, is_ordinary
from gpuleash.node import accounts, deadline, proc, programs
from gpuleash.node.examine import MOST_ENVIRON_BYTES

CONTROL = "nvidia-cuda-mps-control"
NAME = CONTROL[:15]  # The kernel cuts the daemon's name and the server's alike.
PIPE_DIRECTORY = "CUDA_MPS_PIPE_DIRECTORY"
SECONDS = 5.0


class Patience:
    """One deadline for a round of questions, to all daemons together."""

    def __init__(self) -> None:
        self._end = time.monotonic() + SECONDS

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()


class Daemon:
    """Anyone can take the name, so it is spoken to with its own ids: a forger reaches only what is theirs."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.env: dict[str, str] | None = None

    def read_environment(self) -> None:
        try:
            with open(f"/proc/{self.process.pid}/environ", "rb") as file:
                pairs = (os.fsdecode(entry).partition("=") for entry in file.read(MOST_ENVIRON_BYTES).split(b"\0"))
            self.env = {key: value for key, _, value in pairs if key == PIPE_DIRECTORY}
        except OSError:
            pass

    def ask(self, command: str, patience: Patience) -> list[str]:
        ids = (self.process.uid, self.process.gid) if os.geteuid() == 0 else None
        return programs.run([CONTROL], patience.seconds_left, self.env, f"{command}\n", ids).split()

    def unreachable(self, error: Exception) -> str:
        return f"cannot reach the MPS control daemon, pid {self.process.pid}: {error}"


class Client:
    def __init__(self, daemon: Daemon, server: str, pid: int) -> None:
        self._daemon, self._server, self._pid = daemon, server, pid

    def terminate(self, patience: Patience) -> str:
        """Have its server end its GPU work. Returns what happened, for the log."""
        try:
            result = " ".join(self._daemon.ask(f"terminate_client {self._server} {self._pid}", patience))[:80]
        except programs.ProgramError as error:
            return self._daemon.unreachable(error)
        outcome = "ended" if result == "0" else f"answered '{result}' when asked to end"
        return f"MPS server {self._server} {outcome} the GPU work of pid {self._pid}"


def clients_among(holders: Sequence[Process], notice: Callable[[str], None]) -> dict[int, Client]:
    """Returns, by pid, those of the holders that an MPS server lists."""
    if not programs.find(CONTROL):
        return {}
    found, pids, patience = {}, {holder.pid for holder in holders}, Patience()
    for daemon in _daemons({holder.uid for holder in holders}):
        try:
            for server in filter(str.isdigit, daemon.ask("get_server_list", patience)):
                listed = map(int, filter(str.isdigit, daemon.ask(f"get_client_list {server}", patience)))
                found.update({pid: Client(daemon, server, pid) for pid in pids.intersection(listed)})
        except programs.ProgramError as error:
            notice(daemon.unreachable(error))
    return found


def _daemons(uids: set[int]) -> list[Daemon]:
    """The system's come first, so that a user's cannot use up their time."""
    named = {}
    for pid in set(proc.pids()) - set(proc.kernel_threads()):
        try:
            if proc.read(f"/proc/{pid}/comm") == f"{NAME}\n".encode() and (process := proc.process(pid)):
                named[pid] = process
        except OSError:
            continue
    daemons = [
        Daemon(process)
        for process in sorted(named.values(), key=lambda process: process.uid)
        if process.ppid not in named and (process.uid in uids or not is_ordinary(process.uid, accounts.uid_min()))
    ]
    deadline.each(Daemon.read_environment, daemons, 1.0)
    return [daemon for daemon in daemons if daemon.env is not None]
