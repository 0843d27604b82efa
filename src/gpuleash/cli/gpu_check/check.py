"""The steps of the check, in order. Each prints what it sees as it goes."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable

from gpuleash.cli.gpu_check import forks, inheritance
from gpuleash.cli.gpu_check.cuda import Device, NoGpu
from gpuleash.cli.gpu_check.gauge import Gauge
from gpuleash.cli.gpu_check.leak import WORKERS, Leak
from gpuleash.cli.gpu_check.signs import Signs
from gpuleash.model import Process
from gpuleash.node import deadline, gpu_memory, proc
from gpuleash.node.examine import Examiner
from gpuleash.node.history import History
from gpuleash.node.nvml import MIB, Gpu
from gpuleash.report.accounting.release import Verifier
from gpuleash.text import printable

SETTLE_SECONDS = 1.0  # The driver may free a dead process's memory a little after its exit.
POLL_SECONDS = 0.02


class NoSuchDevice(Exception):
    """The message says which there are."""


class Failed(Exception):
    """gpuleash did not find the leak, or did not free it."""


class NotProven(Exception):
    """The workers were found and ended, but no figure shows that this freed anything."""


def run(ordinal: int, mib: int, seconds: float) -> None:
    """Returns only if the memory was seen to leak, and then to come back."""
    with contextlib.closing(Gauge(seconds)) as gauge:
        nvml_seconds = gauge.start()
        with contextlib.closing(Leak(seconds)) as leak:
            device = _choose(leak, ordinal)
            gauge.follow(device.uuid)
            _introduce(device, gauge, nvml_seconds)
            signs = Signs()
            _make_leak(leak, gauge, signs, mib, seconds)
            orphaned = _read_and_show("Rank killed", gauge, leak)
            holders = _find(leak)
            signs.of_nvml(orphaned, [pid for pid, _ in leak.workers], _examine([gauge.pid]))
            _show("Signs for rank", *signs.lines)
            _show("ReapAt=rank", signs.verdict())
            doubt = _why_no_leak_shows(orphaned, gauge, mib) if orphaned else None
            _end_and_verify(leak, gauge, holders, mib, seconds)
        if gauge.problem:
            raise NotProven(f"the workers were found and ended, but {gauge.problem}")
        if doubt:
            raise doubt
        _show("Closing in forks", forks.verdict(gauge, ordinal, mib, seconds))


def _why_no_leak_shows(orphaned: Gpu, gauge: Gauge, mib: int) -> Exception | None:
    """`orphaned` is the reading after the rank's death. Returns None if it shows the leak as the hooks need it to."""
    if not gauge.is_pinned(orphaned, mib):
        leaked = f"only {max(gauge.pinned_mib(orphaned), 0)} MiB stayed in use with them"
        return NotProven(
            f"the workers held the device files, but {'NVML listed no dead pid' if orphaned.unified else leaked}"
        )
    if orphaned.has_list and not gauge.lists_a_dead_pid(orphaned):
        return Failed("the workers pinned the memory, but NVML listed no pid for it, so no job would wait for them")
    return None


def _show(topic: str, *lines: str) -> None:
    for line in lines or ("none",):
        print(f"{topic:<18}{printable(line)}", flush=True)
        topic = ""


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _choose(leak: Leak, ordinal: int) -> Device:
    if ordinal >= (count := leak.count_devices()):
        raise NoSuchDevice(f"CUDA has no device {ordinal}. It sees {count}, numbered from 0")
    device = leak.choose(ordinal)
    if device.mps:
        raise NoGpu("an MPS server shares this GPU, and killing one of its clients can harm the others")
    return device


def _introduce(device: Device, gauge: Gauge, nvml_seconds: float) -> None:
    module = (proc.read("/sys/module/nvidia/version") or b"unknown").decode().strip()
    _show("GPU", f"{device.name}, {device.uuid}")
    _show("Versions", f"driver {module}, CUDA {device.cuda_version}, Linux {os.uname().release}")
    if gauge.problem:
        return _show("NVML", f"no figures: {gauge.problem}")
    size = "whose memory is the system's, so this goes by pids" if gauge.idle.unified else f"{gauge.idle.total_mib} MiB"
    mig = ", summed over its MIG instances" * gauge.idle.mig
    _show("NVML", f"/dev/nvidia{gauge.idle.minor}, {size}{mig}")
    _show("", f"{nvml_seconds:.2f} s for nvmlInit and a first reading")
    _show("Before", *_figures(gauge.idle, None))


def _make_leak(leak: Leak, gauge: Gauge, signs: Signs, mib: int, seconds: float) -> None:
    leak.fill(mib * MIB)
    leak.fork_workers()
    rank, workers = leak.rank[0], [pid for pid, _ in leak.workers]
    _show("Leak", f"a rank, pid {rank}, took {mib} MiB and forked {WORKERS} workers, pids {_listed(workers)}")
    for whose, pid in ("Rank", rank), ("Worker", workers[0]):
        _show(f"{whose}'s fds", *_read_of(pid, inheritance.fds, seconds))
        _show(f"{whose}'s maps", *_read_of(pid, inheritance.mappings, seconds))
    _read_and_show("Rank alive", gauge, leak)
    signs.of_living(_examine([rank]), _examine(workers))
    leak.crash()
    time.sleep(SETTLE_SECONDS)


def _read_of(pid: int, read: Callable[[int], list[str]], seconds: float) -> list[str]:
    lines: list[str] = []
    try:
        return lines if deadline.finishes(lambda: lines.extend(read(pid)), seconds) else ["reading them hangs"]
    except OSError as error:
        return [f"cannot read them: {error.strerror}"]


def _read_and_show(topic: str, gauge: Gauge, leak: Leak) -> Gpu | None:
    if gpu := gauge.read():
        _show(topic, *_figures(gpu, leak))
    return gpu


def _figures(gpu: Gpu, leak: Leak | None) -> list[str]:
    roles = {leak.rank[0]: "the rank"} | {pid: "a worker" for pid, _ in leak.workers} if leak else {}
    dead = gpu_memory.dead_pids(gpu)
    blamed = [
        f"NVML lists pid {pid} ({roles.get(pid, 'not ours')}, {'dead' if pid in dead else 'running'})"
        + (f" for {mib} MiB" if mib is not None else "")
        for pid, mib in gpu.blamed
    ]
    return [*[f"{gpu.used_mib} MiB in use"] * (gpu.used_mib is not None), *(blamed or ["NVML lists nobody"])]


def _examine(pids: list[int]) -> list[Process]:
    return list(Examiner().examine(filter(None, (proc.process(pid, proc.mark_of(pid) or 0) for pid in pids))).values())


def _find(leak: Leak) -> list[Process]:
    """With the sweep's own code."""
    workers = _examine([pid for pid, _ in leak.workers])
    holders = [worker for worker in workers if worker.key in leak.workers and worker.devices]
    _show("gpuleash finds", *(f"pid {p.pid} holding {_listed(sorted(p.devices))}" for p in holders))
    if len(holders) < len(leak.workers):
        why = "".join(f". Pid {worker.pid}: {worker.unseen}" for worker in workers if worker.unseen)
        raise Failed(f"gpuleash sees a GPU in only {len(holders)} of the {len(leak.workers)} workers{why}")
    return holders


def _end_and_verify(leak: Leak, gauge: Gauge, holders: list[Process], mib: int, seconds: float) -> None:
    history, notice = History(shared=False), functools.partial(_show, "The log would say")
    with contextlib.closing(gpu_memory.Readings(history, notice)) as session:
        verifier = Verifier(session, notice)
        if not gauge.problem and session.first():
            verifier.note_before(0, {holder.pid: holder.devices for holder in holders})
        began = time.monotonic()
        if left := leak.end_workers():
            raise Failed(f"these workers have outlived SIGKILL by {seconds:g} s: {_listed(left)}")
        _show("Workers ended", f"{time.monotonic() - began:.2f} s after SIGTERM")
        while (gpu := gauge.read()) and gauge.is_pinned(gpu, mib):
            if time.monotonic() > began + seconds:
                _show("Not released", *_figures(gpu, leak))
                raise Failed(f"{gauge.what_stays(gpu)} {seconds:g} s after SIGTERM")
            time.sleep(POLL_SECONDS)
        if gpu:
            _show("Released", f"{time.monotonic() - began:.2f} s after SIGTERM", *_figures(gpu, leak))
            gone_at = proc.now()
            session.read(seconds)
            for release in verifier.releases(0, gone_at):
                if release.gpu == gpu.minor and release.released is not None:
                    verdict = "released" if release.released else f"{release.remaining_mib} MiB not released"
                    _show("The log would say", f"{release.reclaimed_mib} MiB reclaimed, {verdict}")
