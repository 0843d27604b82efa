"""Whether `close_gpu_in_forks` works with this driver: a second rank dies, and its workers get no signal."""

from __future__ import annotations

import contextlib
import time

from gpuleash.cli.gpu_check import inheritance
from gpuleash.cli.gpu_check.cuda import CudaError, NoGpu
from gpuleash.cli.gpu_check.gauge import Gauge
from gpuleash.cli.gpu_check.leak import WORKERS, Leak
from gpuleash.node import proc
from gpuleash.node.nvml import MIB

POLL_SECONDS = 0.02
DOES_NOT_WORK = "DOES NOT WORK with this driver"


def verdict(gauge: Gauge, ordinal: int, mib: int, seconds: float) -> str:
    """Returns a line for people. The hooks do not need this to work, so it never fails the check."""
    try:
        with contextlib.closing(Leak(seconds)) as leak:
            leak.count_devices()
            leak.choose(ordinal)
            leak.close_gpu_in_forks()
            leak.fill(mib * MIB)
            leak.fork_workers()
            if kept := inheritance.fds(leak.workers[0][0]):
                return f"{DOES_NOT_WORK}: a worker still has {', '.join(kept)}"
            return _after_a_crash(leak, gauge, mib, seconds)
    except BrokenPipeError:
        raise
    except (CudaError, NoGpu, OSError) as error:
        return f"not proven: {error}"


def _after_a_crash(leak: Leak, gauge: Gauge, mib: int, seconds: float) -> str:
    before = gauge.read()
    began = time.monotonic()
    leak.crash()
    while (after := gauge.read()) and gauge.is_pinned(after, mib):
        if time.monotonic() > began + seconds:
            return f"{DOES_NOT_WORK}: {gauge.what_stays(after)} {seconds:g} s after SIGKILL for the rank"
        time.sleep(POLL_SECONDS)
    took = time.monotonic() - began
    if not (before and after):
        return f"not proven: {gauge.problem}"
    returned = (before.used_mib or 0) - (after.used_mib or 0)
    if not after.unified and returned < mib // 2:
        return f"not proven: the memory in use fell by only {max(returned, 0)} MiB"
    if not all(proc.is_alive(*worker) for worker in leak.workers):
        return "not proven: a worker has ended too"
    freed = "NVML's list was clear" if after.unified else f"{returned} MiB came back"
    return (
        f"works with this driver: {freed} {took:.2f} s after SIGKILL for a second rank, "
        f"while its {WORKERS} workers lived on"
    )
