"""Start the command as its holder would have: same process group, terminal, fds, environment and ignored signals."""

from __future__ import annotations

import errno
import os
import shutil
import signal

from gpuleash.leash import kernel
from gpuleash.leash.channel import Orders


class Child:
    """Forked at once, with signals blocked. It runs nothing until `release`."""

    def __init__(self, orders: Orders) -> None:
        gate, self._opener = os.pipe()
        self._verdict, failure = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._opener)
                kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGTERM)
                if os.read(gate, 1):
                    _become(orders)
            except OSError as error:
                os.write(failure, bytes([error.errno or errno.EINVAL]))
            finally:
                os._exit(127)
        self.fds = [gate, self._opener, self._verdict]
        os.close(failure)

    def release(self) -> int:
        """Returns the errno of the exec, or 0."""
        os.write(self._opener, b".")
        failure = os.read(self._verdict, 1)
        for fd in self.fds:
            os.close(fd)
        return failure[0] if failure else 0


def _become(orders: Orders) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two for itself.
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, orders.mask)
    program, *arguments = orders.command
    if not program:
        raise OSError(errno.ENOENT, "")
    try:
        os.execvpe(program, orders.command, orders.environment)
    except OSError as error:
        path = os.fsdecode(orders.environment.get(b"PATH", os.defpath))
        script = shutil.which(os.fsdecode(program), path=path) if error.errno == errno.ENOEXEC else None
        if script is None or _is_binary(script):
            raise
        shell = b"/bin/sh"  # What runs a script that has no `#!`.
        os.execve(shell, [shell, os.fsencode(script), *arguments], orders.environment)


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(256)
