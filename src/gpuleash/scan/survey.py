"""The whole look, for a node that is not clean: the suspects, and all around them that the rule asks about."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from gpuleash import settings
from gpuleash.model import Process, Snapshot
from gpuleash.node import proc, records, settings_file, slurmconf
from gpuleash.node.claims import HELPER, Claims
from gpuleash.node.meter import Meter
from gpuleash.scan.exempt import Exemptions
from gpuleash.scan.inquiry import Inquiry
from gpuleash.scan.observer import Observer
from gpuleash.scan.running import RunningWork


class Survey:
    """`notice` is told of whatever could not be found out."""

    def __init__(self, observer: Observer, notice: Callable[[str], None]) -> None:
        self.observer, self._notice = observer, notice
        known, recorded = observer.known, records.load()
        site = slurmconf.site(slurmconf.locate(recorded.slurm_conf), known.moment.node)
        moment = known.moment.but(cluster=known.moment.cluster or site.cluster)
        observer.known = known.but(site=site, moment=moment)
        self.claims = Claims(shared=moment.writes)
        self.meter = Meter(self.claims, notice)
        self.inquiry = Inquiry(site, notice)
        self._exemptions, self._running = Exemptions(notice), RunningWork()
        self._stamp = ""
        self._adopters: frozenset[int] | None = None
        self._above = _ancestors()
        self._read_settings()

    def look(self, first: Snapshot | None = None) -> Snapshot:
        """`first` is a look that the observer has only just taken."""
        self._read_settings()
        known = self.observer.known
        snapshot = first.but(site=known.site, moment=known.moment) if first else self.observer.look()
        snapshot = self._running.add_connections(snapshot)
        snapshot = snapshot.but(adopters=self._find_adopters(snapshot), **self.meter.facts(snapshot))
        return self._complete(snapshot)

    def again(self, snapshot: Snapshot) -> Snapshot:
        """The same processes, with the settings, the records and the controller's answers as they are now."""
        self._read_settings()
        return self._complete(self.observer.read_records(snapshot))

    def _complete(self, snapshot: Snapshot) -> Snapshot:
        self.claims.refresh()
        known, me = self.observer.known, os.getpid()
        below = {pid for pid, process in snapshot.tree.items() if process.ppid == me}
        snapshot = snapshot.but(
            settings=known.settings, answers=known.answers, jobs_of=known.jobs_of, claims=dict(self.claims.known),
            own=frozenset({me, *self._above, *below, *self.claims.living(HELPER)}),
        )  # fmt: skip
        return snapshot.but(running=self._running.jobs(snapshot), **self._exemptions.facts(snapshot))

    def _read_settings(self) -> None:
        known, stamp = self.observer.known, settings_file.stamp()
        if stamp == self._stamp:
            return
        try:
            chosen = settings_file.load(node=known.moment.node, least_grace=known.site.kill_wait)
        except settings.SettingsError as error:
            chosen = known.settings  # Whoever started this has dealt with a file that was bad from the start.
            if self._stamp or known.moment.kind.ends:
                self._notice(f"{error}. Nothing is ended until this is fixed")
                chosen = settings.Settings(mode="off", log_file=chosen.log_file)
        self._stamp, self.observer.known = stamp, known.but(settings=chosen)

    def _find_adopters(self, snapshot: Snapshot) -> frozenset[int]:
        """In a container, jobs' orphans may go to a subreaper above slurmd, and not to PID 1."""
        if self._adopters is None and any(_may_be_adopted(p, snapshot) for p in snapshot.suspects.values()):
            stepds = (proc.process(snapshot.records.steps[step].stepd[0]) for step in snapshot.live)
            self._adopters = frozenset({1, proc.adopter(), *(stepd.ppid for stepd in stepds if stepd)})
        return self._adopters or snapshot.adopters


def _may_be_adopted(process: Process, snapshot: Snapshot) -> bool:
    parent = snapshot.tree.get(process.ppid)
    return parent is not None and parent.uid != process.uid and not parent.is_stepd


def _ancestors() -> set[int]:
    found, pid = set(), os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1 and pid not in found and (process := proc.process(pid)):
            found.add(pid)
            pid = process.ppid
    return found
