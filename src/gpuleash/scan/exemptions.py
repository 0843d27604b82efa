"""Whom the exemptions mean. The directory service may hang or be down, so an answer may be "unknown"."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
from collections.abc import Callable

from gpuleash.model import Process, Snapshot
from gpuleash.node import deadline, proc

LOOKUP_SECONDS = 3.0


class Exemptions:
    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._asked: set[str] = set()
        self._users: dict[str, pwd.struct_passwd] = {}  # By name or uid.
        self._groups: dict[str, grp.struct_group] = {}  # By @name or @gid.
        self._real_paths: dict[str, str] = {}

    def add_to(self, snapshot: Snapshot) -> Snapshot:
        every = (snapshot.settings, *snapshot.settings.partitions.values())
        self._resolve([path for chosen in every for path in chosen.exempt_programs])
        entries = {entry for chosen in every for entry in chosen.exempt_users}
        return snapshot.but(exempt_as=self._users_meant(entries, snapshot), real_paths=dict(self._real_paths))

    def _resolve(self, paths: list[str]) -> None:
        """The kernel names a program by its real path."""
        new = [path for path in paths if path not in self._real_paths]
        self._real_paths.update(zip(new, new))
        deadline.each(lambda path: self._real_paths.update({path: os.path.realpath(path)}), new, LOOKUP_SECONDS)

    def _users_meant(self, entries: set[str], snapshot: Snapshot) -> dict[int, dict[str, bool | None]]:
        samples = {process.uid: process for process in snapshot.processes.values()} if entries else {}
        self._look_up({*entries, *map(str, samples)})
        return {uid: {entry: self._means(entry, each, snapshot) for entry in entries} for uid, each in samples.items()}

    def _look_up(self, entries: set[str]) -> None:
        new = sorted(entries - self._asked)
        self._asked.update(new)
        deadline.each(self._find, new, LOOKUP_SECONDS)
        for entry in new:
            if not (entry in self._users or entry in self._groups or entry.lstrip("@").isdecimal()):
                kind = "group" if entry.startswith("@") else "user"
                self._notice(f"ExemptUsers names '{entry}', and this node knows no such {kind}")

    def _find(self, entry: str) -> None:
        name = entry.removeprefix("@")
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            if name == entry:
                self._users[entry] = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
            else:
                self._groups[entry] = grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)

    def _means(self, entry: str, process: Process, snapshot: Snapshot) -> bool | None:
        """Returns whether the entry means the process's user, or None if that cannot be known."""
        account = self._users.get(str(process.uid))
        name = account.pw_name if account else snapshot.slurms_name_for(process.uid)
        if entry.startswith("@"):
            return self._is_in_group(entry, process, account, name)
        if entry.isdecimal():
            return int(entry) == process.uid
        if entry in self._users:
            return self._users[entry].pw_uid == process.uid
        return name == entry if name else None

    def _is_in_group(
        self, entry: str, process: Process, account: pwd.struct_passwd | None, name: str | None
    ) -> bool | None:
        gids = {process.gid, *([account.pw_gid] if account else ())}
        with contextlib.suppress(OSError):
            gids |= proc.groups(process.pid)
        if group := self._groups.get(entry):
            return group.gr_gid in gids or name in group.gr_mem
        if entry[1:].isdecimal():
            return int(entry[1:]) in gids
        return False if account else None  # If the directory knows the user, it is up, and has no such group.
