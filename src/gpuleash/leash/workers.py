"""Workers die with their rank."""

from __future__ import annotations

import os
from collections.abc import Callable

from gpuleash.leash import origin
from gpuleash.leash.tie import tie

_covering = False


def worker_init(then: Callable[[int], object] | None = None) -> Callable[[int], None]:
    """A `worker_init_fn` that gets each worker SIGKILLed when its rank ends, and then calls `then`.

    It can be pickled if `then` can.
    """
    if then is not None and not callable(then):
        raise TypeError(f"worker_init takes your own init function, not {then!r}. Write worker_init_fn=worker_init()")
    return _WorkerInit(then)


def tie_workers() -> None:
    """From now on, whatever os.fork or multiprocessing starts is SIGKILLed when the process that started it ends.

    That holds for their children too, and for every start method. Calling it again changes nothing.
    """
    global _covering
    if _covering:
        return
    import multiprocessing

    _covering = True
    os.register_at_fork(after_in_child=_tie_to_forker)
    # spawn and forkserver run no hook of ours. But each Process copies this dict, and its child unpickles it.
    vars(multiprocessing.current_process())["_config"]["gpuleash"] = _Passenger()


class _WorkerInit:
    def __init__(self, then: Callable[[int], object] | None) -> None:
        self._then = then

    def __call__(self, worker_id: int) -> None:
        if rank := origin.starter():
            tie(rank, "rank")
        if self._then is not None:
            self._then(worker_id)


class _Passenger:
    def __reduce__(self) -> tuple[Callable[[int], _Passenger], tuple[int]]:
        return _arrive, (os.getpid(),)


def _arrive(rank: int) -> _Passenger:
    if rank != os.getpid():
        tie(rank, "rank")
        tie_workers()
    return _Passenger()


def _tie_to_forker() -> None:
    if rank := origin.forker():
        tie(rank, "rank")
