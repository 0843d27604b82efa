"""Real munged, slurmctld and slurmd from the distribution, on private nodes."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from lab.node import GPUS, Node
from lab.waiting import until

FREEZER = Path("/sys/fs/cgroup/freezer")
SLURM_CONF = {
    "ClusterName": "lab",
    "SlurmctldHost": "node1(127.0.0.1)",
    "SlurmUser": "root",
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU",
    "GresTypes": "gpu",
    "StateSaveLocation": "/run/slurm-state",
    "SlurmdSpoolDir": "/run/slurm-spool",
    "SlurmdLogFile": "/var/log/slurmd.log",
    "SlurmctldLogFile": "/var/log/slurmctld.log",
    "SlurmdPidFile": "/run/slurmd.pid",
    "SlurmctldPidFile": "/run/slurmctld.pid",
    "SlurmdParameters": "config_overrides",
    "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1",
    "AuthInfo": "cred_expire=10",  # A requeued job waits this long.
    "ReturnToService": "2",
    "KillWait": "3",
    "MailProg": "/bin/true",
    "MpiDefault": "none",
}


@functools.cache
def slurm_release():
    """Such as (22, 5)."""
    version = subprocess.check_output(["/usr/sbin/slurmd", "-V"], text=True).split()[-1]
    return tuple(int(part) for part in version.split(".")[:2])


def has_cgroup_v1():
    return os.access(FREEZER, os.W_OK)


class Cluster(Node):
    """node1, which is the controller too. Further nodes are in `nodes`.

    `slurm` overrides keys of slurm.conf, and None drops one. `lines` is appended to it. With `leash` false,
    gpuleash is not wired in. `prefix` names an installation other than the product's shared one. `prepare` is
    called with each node before its daemons start, and `slurmd` is the command that starts slurmd. With `nvml` false
    the nodes have no driver, so a GPU's index is its minor, and nothing tells an open GPU from a pinned one.
    """

    def __init__(
        self, product, settings="GraceSeconds=2", slurm=None, lines="", *,
        leash=True, prefix=None, nodes=1, prepare=None, slurmd="slurmd", reaps=True, nvml=True,
    ):  # fmt: skip
        super().__init__(product, reaps=reaps, nvml=nvml)
        self.nodes, self._slurmd = [self], slurmd
        try:
            self.prefix = (prefix or product.prefix) if leash else None
            self.hooks = self.prefix and f"{self.prefix}/libexec/gpuleash"
            for number in range(2, nodes + 1):
                self.nodes.append(self.cleanups.enter_context(Node(product, f"node{number}", beside=self, nvml=nvml)))
            key = os.urandom(128)
            for node in self.nodes:
                self._write_files(node, settings, slurm or {}, lines)
                if prepare:
                    prepare(node)
                node.write("/run/munge/key", key, 0o600)
                node.ok(
                    "cd /run/munge; munged -f --key-file $PWD/key --log-file $PWD/log --seed-file $PWD/seed", "root"
                )
            self.ok("mkdir /run/slurm-state; slurmctld", "root")
            self.wait_controller()
            for node in self.nodes:
                node.ok(f"mkdir /run/slurm-spool; {slurmd}", "root")
            for node in self.nodes:
                self.wait_state("idle", node.name)
        except BaseException:
            print(self.story())
            self.close()
            raise

    def _write_files(self, node, settings, slurm, lines):
        hooks = {"Prolog": f"{self.hooks}/prolog", "Epilog": f"{self.hooks}/epilog"} if self.prefix else {}
        keys = {key: value for key, value in (SLURM_CONF | hooks | slurm).items() if value is not None}
        text = "".join(f"{key}={value}\n" for key, value in keys.items())
        for number, each in enumerate(self.nodes, 1):
            text += f"NodeName={each.name} NodeAddr=127.0.0.{number} Port={6817 + number} CPUs=64 Gres=gpu:{GPUS}\n"
        node.write("/etc/slurm/slurm.conf", f"{text}PartitionName=gpu Nodes=ALL Default=YES State=UP\n{lines}\n")
        node.write("/etc/slurm/gres.conf", f"Name=gpu File=/dev/nvidia[0-{GPUS - 1}]\n")
        # Left to choose, slurmd fails where it finds no cgroups, and asks the host's systemd where it finds v2.
        tracks = keys["ProctrackType"] == "proctrack/cgroup"
        plugin = "cgroup/v1" if tracks or slurm_release() < (24, 5) else "disabled"
        node.write("/etc/slurm/cgroup.conf", f"CgroupPlugin={plugin}\n")
        if tracks:
            self._give_own_freezer(node)
        if self.prefix:
            node.write("/etc/slurm/plugstack.conf", f"include {self.prefix}/share/gpuleash/plugstack.conf\n")
            node.configure(settings)

    def _give_own_freezer(self, node):
        """Slurm names its cgroups after the node, so two clusters would share them."""
        own = Path(tempfile.mkdtemp(prefix="gpuleash-lab-", dir=FREEZER))
        node.ok(f"mount --bind {own} {FREEZER}", "root")
        self.afterwards.callback(lambda: [os.rmdir(path) for path, _, _ in os.walk(own, topdown=False)])

    def submit(self, script, user="ana", options="--gres=gpu:1", **env):
        """Submit a bash script, and return the job's id. Its output goes to slurm-ID.out."""
        submit = f'sbatch --parsable {options} <<<"#!/bin/bash\n$SCRIPT"'
        return int(self.ok(submit, user, SCRIPT=script, **env))

    def allocate(self, user="ana", options="--gres=gpu:1"):
        """An allocation with no step and no shell. Returns its id."""
        return int(self.ok(f"salloc --no-shell {options} 2>&1", user).split("Granted job allocation ")[1].split()[0])

    def job_state(self, job):
        return self.ok(f"squeue -h -t all -j {job} -o %T", "root")

    def wait_gone(self, job=None):
        """Wait until the job, or every job, has left the queue, which is after its Epilog."""

        def gone():
            queue = self.ok("squeue -h -o %A", "root").split()
            return str(job) not in queue if job else not queue

        until(gone, f"job {job} to leave the queue" if job else "an empty queue")

    def run_empty_job(self, user="ben"):
        """Make the node run one Prolog and one Epilog, and return that job's id."""
        job = int(self.ok("srun -Q printenv SLURM_JOB_ID", user))
        self.wait_gone(job)
        return job

    def complete(self, script, user="ana", options="--gres=gpu:1"):
        """Run a batch job, which has to succeed, to the end of its Epilog. Returns its id."""
        job = self.submit(script, user, options)
        self.wait_gone(job)
        assert self.job_state(job) == "COMPLETED", self.read(f"slurm-{job}.out")
        return job

    def next_job_finds_gpus_free(self, user="cleo"):
        """It asks for all of them, so it starts only once the jobs that have one are gone."""
        probes = " && ".join(f"flock -xn /dev/nvidia{gpu} true" for gpu in range(GPUS))
        done = self.run(f"srun -Q --gres=gpu:{GPUS} sh -c '{probes} || exit 77'", user)
        assert done.code in (0, 77), done.err
        return done.code == 0

    def state(self, node="node1"):
        return self.ok(f"sinfo -h -n {node} -o %T", "root")

    def reason(self, node="node1"):
        return self.ok(f"sinfo -h -n {node} -o %E", "root")

    def wait_state(self, state, node="node1"):
        until(lambda: self.state(node) == state, f"{node} to be {state}")

    def wait_controller(self):
        until(lambda: self.read("/var/log/slurmctld.log").count("Running as primary"), "slurmctld to start")
        until(lambda: "UP" in self.run("scontrol ping", "root").out, "slurmctld to answer")

    def daemon(self, name):
        """The pid of slurmd or slurmctld."""
        return int(self.read(f"/run/{name}.pid"))

    def restart_slurmd(self):
        old = self.daemon("slurmd")
        self.kill(old, "TERM")
        self.wait_dead(old)
        self.ok(self._slurmd, "root")
        until(lambda: self.run("scontrol show slurmd", "root").code == 0, "slurmd to answer")

    def records(self):
        """The files under /run/gpuleash that belong to a step, a job or a process."""
        return sorted(f"{path.parent.name}/{path.name}" for path in self.path("/run/gpuleash").glob("*/*"))

    def story(self):
        """The ends of the logs, for a failure's report."""
        logs = [(node, f"/var/log/{name}") for node in self.nodes for name in ("slurmd.log", "gpuleash.jsonl")]
        logs.append((self, "/var/log/slurmctld.log"))
        return "\n".join(f"--- {node.name}:{path}\n{node.read(path)[-5000:]}" for node, path in logs)
