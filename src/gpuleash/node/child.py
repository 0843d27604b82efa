"""A child process that answers questions through a library that may hang or crash, and can be abandoned."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Any

LONGEST_CALL_SECONDS = 60  # A child whose parent was killed ends by itself.
REAP_SECONDS = 0.2


class NoAnswer(Exception):
    """The child raised an exception or died."""


class Child:
    """`serve` runs in the child, once per question. Questions and answers are whatever JSON can carry."""

    def __init__(self, serve: Callable[[Any], object]) -> None:
        questions, self._questions = os.pipe()
        self._answers, answers = os.pipe()
        self._buffer = b""
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _serve_all(serve, questions, answers)
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answers)

    def ask(self, question: object = None) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._questions, json.dumps(question).encode() + b"\n")

    def has_answered(self, within: float = 0) -> bool:
        return b"\n" in self._buffer or bool(select.select([self._answers], [], [], within)[0])

    def answer(self, seconds: float) -> Any:
        """The answer to the oldest open question. After a TimeoutError it may still come."""
        deadline = time.monotonic() + seconds
        while b"\n" not in self._buffer:
            if not select.select([self._answers], [], [], max(0, deadline - time.monotonic()))[0]:
                raise TimeoutError
            if not (more := os.read(self._answers, 1 << 16)):
                raise NoAnswer("it crashed")
            self._buffer += more
        line, _, self._buffer = self._buffer.partition(b"\n")
        error, value = json.loads(line)
        if error:
            raise NoAnswer(error)
        return value

    def close(self) -> None:
        """One that is stuck in a driver outlives SIGKILL, so this does not wait for long."""
        os.close(self._questions)
        os.close(self._answers)
        deadline = time.monotonic() + REAP_SECONDS
        with contextlib.suppress(ChildProcessError):
            while not os.waitpid(self.pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                os.kill(self.pid, signal.SIGKILL)  # An unreaped child keeps its pid.
                time.sleep(0.002)


def _serve_all(serve: Callable[[Any], object], questions: int, answers: int) -> None:
    # It must hold none of the hook's pipes: whoever reads them would wait for it.
    null = os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {questions, answers, null}:
        os.dup2(null, fd)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with open(questions, "rb") as lines, open(answers, "w") as out:
        for line in lines:
            signal.alarm(LONGEST_CALL_SECONDS)
            try:
                reply = [None, serve(json.loads(line))]
            except Exception as error:
                reply = [str(error) or type(error).__name__, None]
            signal.alarm(0)
            print(json.dumps(reply), file=out, flush=True)
