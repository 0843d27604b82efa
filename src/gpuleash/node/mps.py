"""Killing an MPS client with work on the GPU can wreck the server's other clients, so its daemon is told first."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping

from gpuleash.model import Process, is_ordinary
from gpuleash.node import accounts, deadline, proc, programs
from gpuleash.node.examine import MOST_ENVIRON_BYTES

CONTROL = "nvidia-cuda-mps-control"
NAME = CONTROL[:15]  # The kernel cuts the daemon's name and the server's alike.
PIPE_DIRECTORY = "CUDA_MPS_PIPE_DIRECTORY"
SECONDS = 5.0  # For all daemons and clients together.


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

    def ask(self, command: str, deadline: float) -> list[str]:
        ids = (self.process.uid, self.process.gid) if os.geteuid() == 0 else None
        return programs.run([CONTROL], deadline - time.monotonic(), self.env, f"{command}\n", ids).split()


def terminate_clients(holders: Mapping[int, int]) -> Iterator[str]:
    """`holders` gives the uid for each pid that is about to die of a signal. Yields what was done, for the log."""
    if not holders or not programs.find(CONTROL):
        return
    deadline = time.monotonic() + SECONDS
    for daemon in _daemons(set(holders.values())):
        try:
            for server in filter(str.isdigit, daemon.ask("get_server_list", deadline)):
                clients = filter(str.isdigit, daemon.ask(f"get_client_list {server}", deadline))
                for client in (client for client in clients if int(client) in holders):
                    result = " ".join(daemon.ask(f"terminate_client {server} {client}", deadline))[:80]
                    outcome = "ended" if result == "0" else f"answered '{result}' when asked to end"
                    yield f"MPS server {server} {outcome} the GPU work of pid {client}"
        except programs.ProgramError as error:
            yield f"cannot reach the MPS control daemon, pid {daemon.process.pid}: {error}"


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
