"""A glance at every process, so that a command looks closely only at the GPU holders and what is around them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from gpuleash.model import Process
from gpuleash.node import deadline, proc
from gpuleash.node.examine import HANG_SECONDS
from gpuleash.node.gpus import Devices

MOST_FDS = 4096  # The close look can give up on a larger table, and go on with it later.


class Glance(NamedTuple):
    may_hold: bool = True  # It has a GPU's name among its files, or could not be read.
    pipes: frozenset[str] = frozenset()
    cpu: float | None = None  # Until this changes, the process has not run, and nothing else has changed.


class Surroundings:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._glances: dict[int, Glance] = {}
        self._kept: set[int] = set()

    def narrow(self, found: Mapping[int, Process], wanted: Collection[int]) -> set[int]:
        """Returns the holders, what shares a pipe with them, their orphans' trees, `wanted`, and all kept before."""
        earlier, glances = self._glances, dict.fromkeys(found, Glance())

        def glance(pid: int) -> None:
            glances[pid] = self._glance(pid, earlier.get(pid))

        deadline.each(glance, list(found.keys() - self._kept - set(wanted)), HANG_SECONDS)
        self._glances = earlier | glances
        holders = {pid for pid in found if glances[pid].may_hold}
        self._kept = _with_their_trees(holders | (self._at_the_ends_of_pipes(holders) & found.keys()), found)
        return self._kept

    def _glance(self, pid: int, earlier: Glance | None) -> Glance:
        cpu = proc.cpu_used(pid)
        if earlier and cpu is not None and earlier.cpu == cpu:
            return earlier
        links = _links(pid)
        if (
            not links
            or any(self._is_a_gpu(pid, fd, link) for link, fd in links.items())
            or self._may_have_one_mapped(pid)
        ):
            return Glance()
        return Glance(may_hold=False, pipes=_pipes(links), cpu=cpu)

    def _is_a_gpu(self, pid: int, fd: str, link: str) -> bool:
        try:
            return self._devices.may_be_one(link) and bool(
                self._devices.identify(link, os.stat(f"/proc/{pid}/fd/{fd}"))
            )
        except OSError:
            return True

    def _may_have_one_mapped(self, pid: int) -> bool:
        try:
            return self._devices.may_be_in_maps(proc.read(f"/proc/{pid}/maps", whole=True) or b"")
        except OSError:
            return True

    def _at_the_ends_of_pipes(self, holders: set[int]) -> set[int]:
        """A process that can read a holder's pipe shows that the holder is no dead end."""
        if not any(each.pipes for each in self._glances.values()):
            return set()
        theirs = frozenset[str]().union(*(_pipes(_links(pid)) for pid in holders))
        return {pid for pid, each in self._glances.items() if not theirs.isdisjoint(each.pipes)}


def _pipes(links: Iterable[str]) -> frozenset[str]:
    return frozenset(link for link in links if link.startswith("pipe:"))


def _links(pid: int) -> dict[str, str]:
    """Returns what its fds lead to, each with one such fd, or nothing if they cannot be read at a glance."""
    links = dict[str, str]()
    with contextlib.suppress(OSError):
        directory = os.open(f"/proc/{pid}/fd", os.O_RDONLY | os.O_DIRECTORY)
        try:
            names = os.listdir(directory)
            links = {os.readlink(name, dir_fd=directory): name for name in names} if len(names) <= MOST_FDS else links
        finally:
            os.close(directory)
    return links


def _with_their_trees(pids: set[int], found: Mapping[int, Process]) -> set[int]:
    """Returns these, with all that is above or below them, and all that is below an orphan above them."""
    above = {each for pid in pids for each in _with_ancestors(pid, found)}
    above_us, adopters = set(proc.ancestors(os.getpid())), {1, proc.adopter()}
    adopters.update(pid for pid in above if found[pid].name == "systemd")
    orphans = {pid for pid in above - above_us - adopters if found[pid].ppid in adopters}
    users = {found[pid].uid for pid in pids}
    return above | _with_descendants(pids | {pid for pid in orphans if found[pid].uid in users}, found)


def _with_ancestors(pid: int, found: Mapping[int, Process]) -> list[int]:
    line = [pid]
    while (parent := found[line[-1]].ppid) in found and parent not in line:
        line.append(parent)
    return line


def _with_descendants(tops: set[int], found: Mapping[int, Process]) -> set[int]:
    children: dict[int, list[int]] = {}
    for process in found.values():
        children.setdefault(process.ppid, []).append(process.pid)
    tree = list(tops)
    for pid in tree:
        tree += (child for child in children.pop(pid, ()) if not _has_a_terminal_of_its_own(child))
    return set(tree)


def _has_a_terminal_of_its_own(pid: int) -> bool:
    """Returns whether it is the top of a tmux pane or the like, and so no part of what is above it."""
    with contextlib.suppress(OSError):
        return bool((stat := proc.stat(pid)) and stat.terminal and stat.session == pid)
    return False
