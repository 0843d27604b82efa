"""What the shim passes on, arms and says. Each test takes a table through one cluster."""

import os

import pytest

from cluster.scenes import lines_of_gpuleash, precede_epilog_script
from lab.cluster import has_cgroup_v1, slurm_release
from lab.waiting import until

PARTITIONS = "PartitionName=calm Nodes=ALL State=UP\nPartitionName=shut Nodes=ALL State=DOWN"
PLUGIN = """\
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <slurm/spank.h>
SPANK_PLUGIN(lab, 1)
int slurm_spank_%s(spank_t spank, int argc, char **argv) { if (spank_remote(spank) == 1) { %s } return 0; }
"""


def in_batch(script, options="", before=""):
    """A `launch` that runs a batch script, whose output becomes its own. Polling for its end is quicker than --wait."""
    submit = f"rm -f out end; {before} sbatch -Q -o out {options} job >/dev/null"
    return f"cat >job <<'END'\n#!/bin/bash\n{script}\ntouch end\nEND\n{submit}; await end; cat out"


def dies_with_stepd(cluster, user="ana", options=""):
    return "Parent death signal: TERM" in cluster.ok(f"srun -Q {options} setpriv --dump", user)


def add_plugin(cluster, callback, code):
    """A SPANK plugin after the shim, to hold a step up or to do to its environment what another Slurm does."""
    cluster.write("/run/lab.c", PLUGIN % (callback, code))
    cluster.ok("cc -shared -fPIC -o /run/lab.so /run/lab.c", "root")
    cluster.ok("echo required /run/lab.so >>/etc/slurm/plugstack.conf", "root")


def pause_steps(cluster, callback):
    """Each step makes the file `paused` in that callback, and then waits for /run/go."""
    add_plugin(cluster, callback, f'system(">{cluster.home}/paused; until [ -e /run/go ]; do /bin/sleep 0.05; done");')


def note_hooks(cluster, then="exit 0"):
    """In place of each hook that the shim starts, keep what it was told as NAME.hook."""
    keep = f"echo $GPULEASH_STEP >>{cluster.home}/${{SLURM_SCRIPT_CONTEXT#gpuleash:}}.hook"
    precede_epilog_script(cluster, f'[ -z "$GPULEASH_STEP" ] || {{ {keep}; {then}; }}')


def test_no_task_that_may_be_exempt_dies_with_its_slurmstepd(cluster):
    spares_ana = [f"ExemptUsers={entry}" for entry in ("ana", "6001", "gpud,@ana")]
    spares_ana += ["ExemptPrograms=/usr/bin/tmux", "PartitionName=gpu ExemptUsers=ana", "Mode=audit", "Mode=warn"]
    others = ["", "ExemptUsers=ben,600,60011,gone", "PartitionName=other ExemptUsers=ana"]
    armed = []
    for settings in spares_ana + others:
        cluster.configure(settings)
        armed += [settings] if dies_with_stepd(cluster) else []
    assert armed == others


def test_gpuleash_in_the_environment_outlasts_export_none(cluster):
    wishes = {
        "GPULEASH=job srun -Q --export=NONE /bin/{}": "job",
        "GPULEASH=rank srun -Q --export=HOME /bin/{}": "rank",
        "GPULEASH=job srun -Q --export=GPULEASH=step /bin/{}": "step",
        "GPULEASH=rank salloc -Q env -u GPULEASH srun {}": "step",
        in_batch("export GPULEASH=job; srun /bin/{}", "--export=NONE"): "job",
        in_batch("srun /bin/{}", "--export=NONE", "GPULEASH=rank"): "rank",
        in_batch("unset GPULEASH; srun {}", "", "GPULEASH=rank"): "step",
    }
    for launch, wish in wishes.items():
        assert cluster.ok(launch.format("bash -c 'echo ${GPULEASH:-step}'")) == wish, launch


def test_the_wait_after_a_step_ends_before_a_time_limit_that_only_the_task_is_told(boot):
    cluster = boot(slurm={"KillWait": 30})
    note_hooks(cluster)
    callback = "task_init_privileged"  # From 23.02, Slurm sets it a little later, and over this.
    code = 'char at[24]; sprintf(at, "%ld", time(NULL) + 6); spank_setenv(spank, "SLURM_JOB_END_TIME", at, 1);'
    add_plugin(cluster, callback, code)
    job = cluster.allocate(options="-t 5")
    if slurm_release() >= (23, 2):
        cluster.ok(f"scontrol update JobId={job} EndTime=now+8", "root")
    cluster.run(f"srun --jobid={job} hold leak")
    assert int(until(lambda: cluster.read("after-step.hook"), "the hook").split()[-1]) <= 6000  # Else 7000 ms.


@pytest.mark.skipif(slurm_release() >= (23, 2), reason="from 23.02 the task is told the time limit")
def test_before_23_02_the_controller_is_asked_the_time_limit_only_for_a_step_that_is_held_up(boot):
    cluster = boot(slurm={"KillWait": 1})
    note_hooks(cluster, then="exec /bin/sleep 900")
    cluster.ok("srun true")
    asked = cluster.exists("after-step.hook")  # On a busy machine, even a clean step may start a hook.
    assert asked or "REQUEST_JOB_END_TIME" not in cluster.ok("sdiag", "root")
    assert cluster.run("srun -Q hold leak").err == ""
    until(lambda: "REQUEST_JOB_END_TIME" in cluster.ok("sdiag", "root"), "the question")


FILL = "cat /dev/zero >/run/gpuleash/filler; true"
READ_ONLY = "mount --bind /run/gpuleash /run/gpuleash; mount -o remount,bind,ro /run/gpuleash"


@pytest.mark.parametrize("when", ["at once", "after the first write", "read-only after the first write"])
def test_nohup_from_srun_pty_outlives_a_run_that_has_no_room_for_the_steps_record(cluster, when):
    cluster.ok("mkdir -p /run/gpuleash; mount -t tmpfs -o size=256k,mode=755 lab /run/gpuleash", "root")
    job = cluster.allocate()
    cluster.ok(f"srun --jobid={job} true")
    pause_steps(cluster, "user_init")
    if when == "at once":
        cluster.ok(FILL, "root")
    ours, theirs = os.openpty()
    client = cluster.start(f"srun --jobid={job} --pty nohup hold run", terminal=theirs)
    cluster.wait_file("paused")
    cluster.ok(f"{READ_ONLY if 'read-only' in when else FILL}; touch /run/go", "root")
    assert client.wait().code == 0
    os.close(ours), os.close(theirs)
    cluster.ok(f"srun --jobid={job} true")
    cluster.run_empty_job()
    cluster.ok("gpuleash reap && gpuleash health", "root")
    assert cluster.untouched("run")
    cluster.ok(f"scancel {job}")
    assert cluster.next_job_finds_gpus_free()


def test_a_line_that_a_hook_writes_before_the_step_has_a_stderr_still_reaches_the_user(cluster):
    job = cluster.allocate()
    cluster.ok(f"srun --jobid={job} true")
    cluster.write("/run/prolog", f"#!/bin/sh\necho gpuleash: an early line\n>{cluster.home}/said\n", 0o755)
    cluster.ok(f"mount --bind /run/prolog {cluster.hooks}/prolog", "root")
    cluster.ok(f"mkdir -p /run/gpuleash/busy; touch /run/gpuleash/busy/{job}", "root")  # So the step has a hook.
    pause_steps(cluster, "init_post_opt")
    client = cluster.start(f"srun --jobid={job} true")
    cluster.wait_file("said")
    cluster.ok("touch /run/go", "root")
    assert "gpuleash: an early line" in client.wait().err


@pytest.mark.skipif(not has_cgroup_v1(), reason="needs the cgroup v1 freezer")
def test_under_cgroups_a_job_is_told_once_that_gpuleash_job_cannot_work(boot):
    cluster = boot(slurm={"ProctrackType": "proctrack/cgroup"})
    assert cluster.run("srun -Q true").err == ""
    for launch in ("GPULEASH=job salloc -Q -n 2 sh -c 'srun -n 2 true; srun true'", "srun -Q --gpuleash=job true"):
        (line,) = lines_of_gpuleash(cluster.run(launch).err)
        assert line.startswith("gpuleash: GPULEASH=job cannot keep") and "proctrack/cgroup" in line


def test_a_job_submitted_to_two_partitions_has_the_settings_of_the_one_that_it_runs_in(boot):
    cluster = boot("PartitionName=calm Mode=warn", lines=PARTITIONS)
    assert not dies_with_stepd(cluster, options="-p shut,calm")
    assert dies_with_stepd(cluster, options="-p shut,gpu")


def test_a_step_has_a_watcher_only_where_one_can_end_or_warn(cluster):
    note_hooks(cluster)
    rows = [("", ""), ("Mode=audit", "rank"), ("ReapAt=rank", "job"), ("ReapAt=parent", ""), ("Mode=warn", "rank")]
    steps = []
    for settings, wish in rows:
        cluster.configure(settings)
        steps.append(int(cluster.ok("srun -Q bash -c 'ulimit -Sx'", GPULEASH=wish)) >> 16)
    until(lambda: cluster.read("dead-rank.hook").count("\n") >= 2, "the watchers")
    assert {int(line.split()[0]) for line in cluster.read("dead-rank.hook").splitlines()} == set(steps[-2:])
