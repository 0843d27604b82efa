"""Tells whether a signal went to the holder alone, or to the command as well.

A signal does not say whom else it was sent to. The witness is a process that nobody means to signal, placed so that
it is hit whenever the command is: in its process group (Ctrl-C, killpg), among the same descendants (scancel), and
with its command line (pkill -f). "gpuleash" is not in its name, because `pkill gpuleash` misses the command.
"""

from __future__ import annotations

import os
import signal

from gpuleash.leash import kernel
from gpuleash.leash.channel import Channel, readable
from gpuleash.leash.inbox import CATCHABLE, Inbox
from gpuleash.node import proc

PING = 0
ANSWER_SECONDS = 2.0  # It may have been stopped along with its group.


class Witness:
    """Start it with signals blocked. `foreign` are fds that it must not keep open."""

    def __init__(self, command: list[bytes], foreign: list[int]) -> None:
        self._channel, far = Channel.pair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                for fd in (self._channel.fd, *foreign):
                    os.close(fd)
                kernel.rename(b"signal-witness", b" ".join([b"(witness)", *command]))
                _testify(far)
            finally:
                os._exit(0)
        far.close()
        self.fds = [self._channel.fd]  # Empty once it is gone.
        self.heard: dict[int, float] = {}
        self._unanswered = 0

    def listen(self) -> None:
        said = self._channel.requests()
        if said is None:
            self.fds = []
            return
        self._unanswered -= said.count(PING)
        self.heard.update((number, proc.now()) for number in said if number != PING)

    def catch_up(self) -> None:
        """Return once `heard` has every signal that was sent before this call."""
        self._channel.request(PING)
        self._unanswered += 1
        while self.fds and self._unanswered and readable(self.fds, ANSWER_SECONDS):
            self.listen()

    def dismiss(self) -> None:
        """Only for a witness that has not been reaped, so that the pid is still its own."""
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def _testify(channel: Channel) -> None:
    inbox = Inbox(CATCHABLE)
    while True:
        readable([inbox.fd, channel.fd], None)
        if (pings := channel.requests()) is None:
            return
        channel.request(*inbox.take(), *pings)
