"""A rank that makes a CUDA context and forks workers, as a DataLoader does. None of them outlives this process."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

from gpuleash.cli.gpu_check.cuda import CudaError, Device, Driver, NoGpu
from gpuleash.kill import loop
from gpuleash.kill.signal import send
from gpuleash.leash import close_gpu_in_forks
from gpuleash.model import Command, Hook, Key, Snapshot, Turn
from gpuleash.node import proc
from gpuleash.node.child import Child, NoAnswer
from gpuleash.node.examine import Examiner
from gpuleash.node.history import History
from gpuleash.scan.occasion import seen_by
from gpuleash.settings import Settings

WORKERS = 3
WATCH_SECONDS = 0.2
POLL_SECONDS = 0.005
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _key(pid: int) -> Key:
    found = proc.stat(pid)
    return pid, found.start if found else 0


class Leak:
    """`seconds` is the longest that any one step may take."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._child = Child(_Rank(_key(os.getpid())).serve)
        self.rank = _key(self._child.pid)
        self.workers: list[Key] = []

    def count_devices(self) -> int:
        return int(self._ask("count"))

    def choose(self, ordinal: int) -> Device:
        return Device._make(self._ask("choose", ordinal))

    def fill(self, size: int) -> None:
        self._ask("fill", size)

    def close_gpu_in_forks(self) -> None:
        self._ask("close_gpu_in_forks")

    def fork_workers(self) -> None:
        with _undisturbed():  # Or there could be workers whose pids nobody knows.
            self.workers = [(pid, start) for pid, start in self._ask("fork")]

    def crash(self) -> None:
        send(*self.rank, signal.SIGKILL)
        deadline = time.monotonic() + self._seconds
        while proc.is_alive(*self.rank):
            if time.monotonic() > deadline:
                raise CudaError(f"pid {self.rank[0]} is still in the driver {self._seconds:g} s after SIGKILL")
            time.sleep(POLL_SECONDS)

    def end_workers(self) -> list[int]:
        """With the sweep's own code. Returns the pids that outlived SIGKILL."""
        workers = _Workers(self.workers, self._seconds)
        loop.Loop(workers, History(shared=False)).run()
        self.workers = []
        return workers.left

    def close(self) -> None:
        self._child.close()
        self.end_workers()

    def _ask(self, *question: object) -> Any:
        self._child.ask(question)
        try:
            skip, value = self._child.answer(self._seconds)
        except TimeoutError:
            raise CudaError(f"CUDA did not answer in {self._seconds:g} s") from None
        except NoAnswer as error:
            raise CudaError(f"CUDA failed: {error}") from None
        if skip:
            raise NoGpu(skip)
        return value


class _Workers(loop.Caller):
    """They are the leftovers of a command that has no grace."""

    def __init__(self, keys: list[Key], seconds: float) -> None:
        self._keys, self._examiner, self._hook = keys, Examiner(), Hook(name="gpu-check", time=proc.now())
        self._settings = Settings(grace_seconds=0.0, kill_wait_seconds=seconds)
        self.left: list[int] = []

    def scan(self) -> Snapshot:
        listed = filter(None, (proc.process(pid, proc.mark_of(pid) or 0) for pid, _ in self._keys))
        found = {pid: process for pid, process in self._examiner.examine(listed).items() if process.key in self._keys}
        command = Command(pid=0, ended_at=self._hook.time)
        snapshot = Snapshot(now=proc.now(), hook=self._hook, settings=self._settings, processes=found, tree=found)
        return seen_by(self._hook, snapshot).but(command=command)

    def after_signals(self, turn: Turn) -> float | None:
        self.left = list(turn.snapshot.processes)
        return POLL_SECONDS if turn.awaited else None


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Rank:
    """The child's side."""

    def __init__(self, check: Key) -> None:
        self._check = check

    def serve(self, question: list[Any]) -> tuple[str | None, object]:
        name, *arguments = question
        try:
            return None, getattr(self, f"_{name}")(*arguments)
        except NoGpu as reason:
            return str(reason), None

    def _count(self) -> int:
        os.setsid()  # Ctrl-C is for the check, which ends the rest in order.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        self._driver = Driver()
        return self._driver.count()

    def _choose(self, ordinal: int) -> Device:
        return self._driver.choose(ordinal)

    def _fill(self, size: int) -> None:
        self._driver.fill(size)

    def _close_gpu_in_forks(self) -> None:
        close_gpu_in_forks()

    def _fork(self) -> list[Key]:
        """Returns once each worker has done whatever a fork does at birth."""
        all_born, born = os.pipe()
        workers = [_key(os.fork() or self._be_worker(born)) for _ in range(WORKERS)]
        os.close(born)
        with open(all_born, "rb") as pipe:
            pipe.read()
        return workers

    def _be_worker(self, born: int) -> int:
        """It never calls CUDA. It leaves by itself if the check is killed."""
        try:
            os.close(born)
            while proc.is_alive(*self._check):
                time.sleep(WATCH_SECONDS)
        finally:
            os._exit(0)
