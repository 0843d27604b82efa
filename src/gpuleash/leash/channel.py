"""What passes between a keeper, its holder (`gpuleash run`, or a program that called `launch`) and their user."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import select
import socket
import struct
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpuleash import settings
from gpuleash.leash.kernel import Mail
from gpuleash.node import settings_file, slurmconf

END, HURRY = Mail(254), Mail(255)  # Any other request of a holder is a signal for the command.
MAIL = struct.Struct("ii")
HEADER_BYTES = 4


class Orders(NamedTuple):
    command: list[bytes]
    environment: dict[bytes, bytes]
    mask: list[int]  # The signals that the command starts with blocked.
    holder: int
    grace: float
    kill_wait: float
    fds: tuple[int, ...] = ()  # For the command alone.
    by_parent: bool = False  # --reap-at parent
    for_a_person: bool = False  # Its stderr is read by one, even if it is no terminal.


class Started(NamedTuple):
    pid: int
    errno: int  # 0 if the exec worked.


class Outcome(NamedTuple):
    status: int | None  # As Popen.returncode. None if the command itself could not be ended.
    lines: list[str]
    free: bool  # Whether nothing is left that holds a GPU, or may.
    hurried: bool
    lingers: bool = False  # The keeper stays on, for a daemon that another run uses.
    daemon_has_gpu: bool = False


def readable(fds: Iterable[int], seconds: float | None) -> set[int]:
    waiting = select.poll()
    for fd in fds:
        waiting.register(fd, select.POLLIN)
    return {fd for fd, _ in waiting.poll(None if seconds is None else min(max(seconds, 0), 3600) * 1000)}


class Channel:
    """One end. Writing to a peer that is gone does nothing, and reading gives None."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        self._socket = end
        self.fd = end.fileno()

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    def request(self, *mail: Mail) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(b"".join(MAIL.pack(*each) for each in mail), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def requests(self) -> list[Mail] | None:
        try:
            return [*map(Mail._make, MAIL.iter_unpack(self._socket.recv(4096, socket.MSG_DONTWAIT)))] or None
        except BlockingIOError:
            return []
        except OSError:
            return None

    def send(self, message: Orders | Started | Outcome) -> bool:
        body = pickle.dumps(message)
        try:
            self._socket.sendall(len(body).to_bytes(HEADER_BYTES, "big") + body, socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True

    def receive(self) -> Any:
        try:
            return pickle.loads(self._read(int.from_bytes(self._read(HEADER_BYTES), "big")))
        except (OSError, EOFError):
            return None

    def peek(self) -> Outcome | None:
        """It stays in the socket, so neither a KeyboardInterrupt nor another thread can lose it."""
        try:
            data = self._socket.recv(1 << 16, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError:
            return None
        whole = len(data) == HEADER_BYTES + int.from_bytes(data[:HEADER_BYTES], "big")
        return pickle.loads(data[HEADER_BYTES:]) if whole else None

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data))):
                raise EOFError
            data += more
        return data


def choose_waits(grace: float | None, kill_wait: float | None) -> tuple[float, float]:
    """None means what the node's own sweeps would take."""
    node = _node_settings() if grace is None or kill_wait is None else settings.Settings()
    return (
        node.grace_seconds if grace is None else check_seconds("grace", grace),
        node.kill_wait_seconds if kill_wait is None else check_seconds("kill_wait", kill_wait),
    )


def _node_settings() -> settings.Settings:
    site = slurmconf.site(slurmconf.locate(), "")
    try:
        return settings_file.load(site=site).of_partition(os.environ.get("SLURM_JOB_PARTITION"))
    except settings.SettingsError:  # A user cannot mend the file, and it is no reason to fail their command.
        return settings.parse(b"", site=site)


def check_seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds, 0 or more, not {value!r}")
    return float(value)


def say(text: str) -> None:
    """A stderr that is closed or broken is no reason to stop cleaning up."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # The last, in a signal handler that cut into a write.
        if sys.stderr:
            sys.stderr.write(f"gpuleash: {text}\n")
            sys.stderr.flush()
