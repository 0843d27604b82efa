"""The whole scan, for a node that is not clean: the processes, and all around them that the rule asks about."""

from __future__ import annotations

import os
from collections.abc import Callable

from gpuleash import settings
from gpuleash.model import Key, Process, Settings, Site, Snapshot
from gpuleash.node import gpu_order, proc, records, settings_file, slurmconf
from gpuleash.node.gpu_memory import Readings
from gpuleash.node.history import HELPER, History
from gpuleash.node.nvml import Gpu
from gpuleash.scan.connections import Connections
from gpuleash.scan.exemptions import Exemptions
from gpuleash.scan.listed import Listed
from gpuleash.scan.occasion import seen_by
from gpuleash.scan.quick import QuickScan
from gpuleash.scan.squeue import Squeue
from gpuleash.scan.unrecorded import UnrecordedJobs


class FullScan:
    """`notice` is told of whatever could not be found out."""

    def __init__(self, quick: QuickScan, notice: Callable[[str], None]) -> None:
        self.quick, self._notice = quick, notice
        hook = quick.known.hook
        site = slurmconf.site(slurmconf.locate(records.load(only_job=0).slurm_conf), hook.node)
        # gres.conf alone does not say which device an index stands for.
        site = site.but(minors=gpu_order.remembered(hook.node))
        quick.known = quick.known.but(site=site)
        quick.learn(cluster=hook.cluster or site.cluster)
        self.history = History(shared=hook.writes)
        self.nvml = Readings(self.history, notice)
        self.squeue = Squeue(site, notice)
        self._exemptions, self._connections, self._unrecorded = Exemptions(notice), Connections(), UnrecordedJobs()
        self._settings_files, self._settings_stamps = settings_file.candidates(), dict[str, str]()
        self._listed = Listed()
        self._has_sought_gpu_order = site.minors is not None
        self._gpu_order_awaits_nvml = False
        self._adopters: frozenset[int] | None = None
        self._started_from = set(proc.ancestors(os.getpid()))
        self._helpers: set[Key] = set()
        self._read_settings()

    def scan(self, first: Snapshot | None = None) -> Snapshot:
        """`first` is a quick scan that has only just been made."""
        self._read_settings()
        self._read_history()
        snapshot = seen_by(self.quick.known.hook, first) if first else self.quick.scan()
        self.nvml.poll()
        if any(process.devices or process.exiting for process in snapshot.processes.values()):
            self.find_gpu_order()
            self.quick.known = self.squeue.with_job_gpus(self.quick.known, snapshot)
        snapshot = self._connections.add_to(snapshot)
        snapshot = snapshot.but(adopters=self._find_adopters(snapshot), unrecorded=self._unrecorded.find(snapshot))
        return self._with_the_rest(self.with_gpu_memory(snapshot))

    def with_gpu_memory(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot, with NVML's latest reading, if it has been asked."""
        memory = self._listed.memory(self.nvml.latest, snapshot)
        return snapshot.but(memory=memory, smi_numbers=self.nvml.smi_numbers())

    def reread(self, snapshot: Snapshot) -> Snapshot:
        """Returns the same processes, with their clients, the settings and the records as they are now."""
        snapshot = self._connections.reread(snapshot)
        self._read_settings()
        return self._with_the_rest(self.quick.read_records(snapshot))

    def _with_the_rest(self, snapshot: Snapshot) -> Snapshot:
        self._read_history()
        known, me = self.quick.known, os.getpid()
        helpers = {pid for pid, process in snapshot.tree.items() if process.ppid == me or process.key in self._helpers}
        snapshot = snapshot.but(
            settings=known.settings,
            site=known.site,
            waiting_job=known.waiting_job,
            answers=known.answers,
            job_gpus=known.job_gpus,
            jobs_of=known.jobs_of,
            jobs_asked_at=known.jobs_asked_at,
            history=dict(self.history.notes),
            own=frozenset({me, *self._started_from, *helpers}),
        )
        return self._exemptions.add_to(snapshot)

    def _read_history(self) -> None:
        """Before and after the processes are read: another sweep's NVML helper may end meanwhile, and lose its note."""
        self.history.refresh()
        self._helpers.update((pid, start) for pid, start, kind in self.history.notes if kind == HELPER)

    def find_gpu_order(self) -> Site:
        """Find out which device each of Slurm's indexes stands for, unless that has been tried."""
        known = self.quick.known
        if not self._has_sought_gpu_order or (self._gpu_order_awaits_nvml and self.nvml.latest):
            minors = gpu_order.minors(known.site, known.hook.node, self._ask_nvml, known.hook.writes)
            self.quick.known = known.but(site=known.site.but(minors=minors))
            self._has_sought_gpu_order, self._gpu_order_awaits_nvml = True, minors is None and self.nvml.is_awaited
        return self.quick.known.site

    def _ask_nvml(self) -> list[Gpu] | None:
        return self.nvml.first() or ([] if self.nvml.is_absent else None)

    def _read_settings(self) -> None:
        known, stamps = self.quick.known, settings_file.stamps(self._settings_files)
        if stamps == self._settings_stamps:
            return
        try:
            chosen = settings_file.load(self._settings_files, known.hook.node, known.site)
        except settings.SettingsError as error:
            chosen = known.settings  # Whoever started this has dealt with a file that was bad from the start.
            if self._settings_stamps or known.hook.ends:
                self._notice(f"{error}. Nothing is ended until this is fixed")
                chosen = Settings(mode="off", log_file=chosen.log_file)
        self._settings_stamps, self.quick.known = stamps, known.but(settings=chosen)

    def _find_adopters(self, snapshot: Snapshot) -> frozenset[int]:
        """In a container, jobs' orphans may go to a subreaper above slurmd, and not to PID 1."""
        if self._adopters is None and any(_may_be_adopted(each, snapshot) for each in snapshot.processes.values()):
            stepds = (proc.process(snapshot.records.steps[step].stepd[0]) for step in snapshot.live)
            self._adopters = frozenset({1, proc.adopter(), *(stepd.ppid for stepd in stepds if stepd)})
        return self._adopters or snapshot.adopters


def _may_be_adopted(process: Process, snapshot: Snapshot) -> bool:
    parent = snapshot.tree.get(process.ppid)
    return parent is not None and parent.uid != process.uid and not parent.is_stepd
