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
        self._users: dict[str, pwd.struct_passwd | None] = {}  # By name or uid.
        self._groups: dict[str, grp.struct_group | None] = {}
        self._real_paths: dict[str, str] = {}

    def facts(self, snapshot: Snapshot) -> dict[str, object]:
        every = (snapshot.settings, *snapshot.settings.partitions.values())
        entries = {entry for chosen in every for entry in chosen.exempt_users}
        paths = [path for chosen in every for path in chosen.exempt_programs if path not in self._real_paths]
        self._real_paths.update(zip(paths, paths))
        # The kernel names a program by its real path.
        deadline.each(lambda path: self._real_paths.update({path: os.path.realpath(path)}), paths, LOOKUP_SECONDS)
        samples = {process.uid: process for process in snapshot.suspects.values()} if entries else {}
        self._look_up([*entries, *map(str, samples)])
        found = {uid: {entry: self._means(entry, p, snapshot) for entry in entries} for uid, p in samples.items()}
        return {"exempt_as": found, "real_paths": dict(self._real_paths)}

    def _look_up(self, entries: list[str]) -> None:
        def find(entry: str) -> None:
            name = entry.removeprefix("@")
            with contextlib.suppress(KeyError, ValueError, OverflowError):
                if name == entry:
                    self._users[entry] = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
                else:
                    self._groups[entry] = grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)

        new = [entry for entry in entries if entry not in self._users and entry not in self._groups]
        self._users.update(dict.fromkeys(entry for entry in new if not entry.startswith("@")))
        self._groups.update(dict.fromkeys(entry for entry in new if entry.startswith("@")))
        deadline.each(find, new, LOOKUP_SECONDS)
        for entry in new:
            if not (self._users.get(entry) or self._groups.get(entry) or entry.lstrip("@").isdecimal()):
                kind = "group" if entry.startswith("@") else "user"
                self._notice(f"ExemptUsers names '{entry}', and this node knows no such {kind}")

    def _means(self, entry: str, process: Process, snapshot: Snapshot) -> bool | None:
        account = self._users[str(process.uid)]
        name = account.pw_name if account else snapshot.slurms_name_for(process.uid)
        if not entry.startswith("@"):
            if entry.isdecimal():
                return int(entry) == process.uid
            named = self._users[entry]
            return named.pw_uid == process.uid if named else name == entry if name else None
        group = self._groups[entry]
        if not (group or entry[1:].isdecimal()):
            return False if account else None
        gids = {process.gid, *([account.pw_gid] if account else ())}
        with contextlib.suppress(OSError):
            gids |= proc.groups(process.pid)
        return (group.gr_gid if group else int(entry[1:])) in gids or bool(group and name in group.gr_mem)
