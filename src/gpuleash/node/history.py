"""What sweeps have found and done to each process, and the lock that says which of them deals with each leak.

A note is a symlink, because symlink(2) makes a name and its text in one step, or fails. Nothing follows it.
"""

from __future__ import annotations

import fcntl
import functools
import math
import os
from collections.abc import Callable

from gpuleash.model import Key, Note
from gpuleash.node import proc, records

HELPER = "helper"  # A child of a sweep that reads NVML, and so holds the GPUs.
LOGGED = {True: "log-end", False: "log-would-end"}  # By whether the sweep acts. It stays until the leak is counted.

Name = tuple[int, int, str]


@functools.lru_cache(64)  # A family's notes are mostly the same, and may be thousands.
def _parse(text: str) -> Note:
    version, time, pid, start, job, devices, *owner = text.split(" ")
    if version != records.VERSION:
        raise ValueError(version)
    return Note(
        time=int(time) / 1000, sweeper=(int(pid), int(start)), job=int(job) or None,
        devices=frozenset(filter(None, devices.split(","))), owner_id=int(owner[0]) if owner else 0,
    )  # fmt: skip


class History:
    """Without `shared`, or where /run cannot be written, notes last only as long as this object."""

    def __init__(self, shared: bool, clock: Callable[[], float] = proc.now) -> None:
        self._shared, self._clock = shared, clock
        self.notes: dict[Name, Note] = {}
        self._on_disk: dict[str, Name] = {}
        self._locks: int | None = None
        self.locked: set[int] = set()
        own = proc.stat(os.getpid())
        self._me = os.getpid(), own.start if own else 0

    def refresh(self) -> None:
        names = set(records.names("claims"))
        for name in self._on_disk.keys() - names:
            self.notes.pop(self._on_disk.pop(name), None)
        for name in names - self._on_disk.keys():
            try:
                pid, start, kind = name.split(".")
                self.notes[int(pid), int(start), kind] = _parse(os.readlink(f"{records.ROOT}/claims/{name}"))
                self._on_disk[name] = int(pid), int(start), kind
            except (OSError, ValueError):
                continue

    def get(self, key: Key, kind: str) -> Note | None:
        return self.notes.get((*key, kind))

    def living(self, kind: str) -> dict[int, Note]:
        """Returns, by pid, the notes of one kind on processes that are alive."""
        return {name[0]: note for name, note in self.notes.items() if name[2] == kind and proc.is_alive(*name[:2])}

    def add(
        self,
        key: Key,
        kind: str,
        job: int | None = None,
        devices: frozenset[str] = frozenset(),
        time: float | None = None,
        owner_id: int = 0,
    ) -> bool:
        """Returns whether this sweep is the first to note it."""
        if self.get(key, kind):
            return False
        # Rounded up, or the scan that came just before a signal would seem to show the process woken by it.
        when, name = math.ceil((self._clock() if time is None else time) * 1000), f"{key[0]}.{key[1]}.{kind}"
        text = f"{records.VERSION} {when} {self._me[0]} {self._me[1]} {job or 0} {','.join(devices).replace(' ', '_')}"
        text += f" {owner_id}" * bool(owner_id)
        try:
            if self._shared:
                os.symlink(text, f"{records.directory('claims', create=True)}/{name}")
                self._on_disk[name] = *key, kind
        except FileExistsError:
            self.refresh()
            if self.get(key, kind):
                return False
        except OSError:
            pass
        self.notes[(*key, kind)] = _parse(text)
        return True

    def drop(self, key: Key, kind: str) -> None:
        name = f"{key[0]}.{key[1]}.{kind}"
        if self.notes.pop((*key, kind), None) and self._shared and self._on_disk.pop(name, None):
            records.remove(f"{records.ROOT}/claims/{name}")

    def lock(self, owner: int) -> bool:
        """Returns whether this sweep is the one that signals and logs for that owner.

        The kernel frees a dead one's lock.
        """
        try:
            if self._shared and owner not in self.locked:
                if self._locks is None:  # Only root can open it, so no user can hold a lock.
                    path = f"{records.directory(create=True)}/owners"
                    self._locks = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, owner)
        except BlockingIOError:
            return False
        except OSError:
            pass
        self.locked.add(owner)
        return True

    def unlock(self, owner: int) -> None:
        if owner in self.locked and self._locks is not None:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, owner)
        self.locked.discard(owner)

    def tidy(self) -> None:
        """Remove the notes on processes that are gone, once they have been counted."""
        self.refresh()
        leaks = set(records.names("leaks"))
        uncounted = {name[:2] for name, note in self.notes.items() if f"{note.owner_id:x}" in leaks}
        gone = {key for key in {name[:2] for name in self.notes} - uncounted if not proc.is_alive(*key)}
        for pid, start, kind in [name for name in self.notes if name[:2] in gone]:
            self.drop((pid, start), kind)
