import json
import re

import pytest

from lab.checkup import doctor_with
from lab.cluster import has_cgroup_v1
from lab.waiting import until

PROOF_ALONE = doctor_with()
LEAKS = "pgrep -f '[A] leak made by'"


def prove(cluster, user="root", command=PROOF_ALONE, **env):
    """Its exit code, and the proof's findings as lines of `level: message`."""
    files = "find /tmp /dev/shm ~ -type f"
    before = cluster.ok(f"{files}; squeue -h -o %A", "root")
    done = cluster.run(f"{command} --prove --json", user, **env)
    assert cluster.ok(f"{files}; squeue -h -o %A", "root") == before and not cluster.run(LEAKS).out
    findings = [finding for finding in json.loads(done.out)["findings"] if finding["check"] == "proof"]
    return done.code, "\n".join("{level}: {message}".format(**finding) for finding in findings)


def start(cluster):
    return cluster.start(f"echo $$ >doctor.pid; exec {PROOF_ALONE} --prove --json", "root")


def is_proved(result, verb="ended"):
    pattern = f"ok: .*the plugin {verb} .* a step of job .*\nok: .*the Epilog {verb} .* the script of job .*"
    return result[0] == 0 and re.fullmatch(pattern, result[1])


def stand_in(cluster, script, body):
    """Put a script in a hook's place. `$hook` is the real one."""
    path = f"{cluster.hooks}/{script}"
    cluster.write("/run/stand-in", f"#!/bin/bash\nhook=/run/real\n{body}\n", 0o755)
    cluster.ok(f"cp {path} /run/real; mount --bind /run/stand-in {path}", "root")


@pytest.mark.parametrize("user", ["root", "ana"])
def test_a_sound_installation_is_proved_beside_a_job_that_has_every_gpu(cluster, user):
    cluster.submit("hold live --attached --gpu 0,1,2,3,4,5,6,7", user, "--gres=gpu:8")
    cluster.pid("live")
    callers = {"GPULEASH": "job", "SBATCH_WAIT": 1, "SLURM_JOB_ID": 1, "SCANCEL_USER": "ben"}
    assert is_proved(prove(cluster, user, "gpuleash doctor", **callers))
    assert cluster.untouched("live") and len(cluster.log("signal")) >= 2


@pytest.mark.parametrize("settings", ["Mode=audit", "PartitionName=gpu Mode=warn"])
def test_where_nothing_is_ended_the_log_is_the_proof(boot, settings):
    cluster = boot(settings)
    assert is_proved(prove(cluster), "logged")
    assert not cluster.log("signal")


def test_a_leak_that_goes_under_audit_is_pointed_out(boot):
    cluster = boot("Mode=audit")
    stand_in(cluster, "epilog", '[[ $SLURM_SCRIPT_CONTEXT = *_slurmd ]] && : >/etc/slurm/gpuleash.conf; $hook "$@"')
    assert "warning: Mode=audit ends nothing, yet" in prove(cluster)[1]


def test_a_log_that_stays_empty_fails_the_proof(boot):
    code, said = prove(boot("Mode=audit LogFile=/none/log"), command=doctor_with(LEAK_SECONDS=1))
    assert code == 1 and "the plugin did not log" in said and "the Epilog did not log" in said


def test_a_log_that_is_a_pipe_is_left_to_its_reader(boot):
    code, said = prove(boot("Mode=audit LogFile=/proc/1/fd/1"))
    assert code == 0 and re.fullmatch("(warning: .*cannot be read back.*\n?){2}", said)


def test_with_reapat_job_both_leaks_are_the_epilogs(boot):
    code, said = prove(boot("ReapAt=job"))
    assert code == 0 and said.count("ok: the Epilog ended") == 2


@pytest.mark.skipif(not has_cgroup_v1(), reason="needs the cgroup v1 freezer")
@pytest.mark.parametrize("mode", ["enforce", "audit"])
def test_with_cgroup_tracking_it_takes_no_credit_for_what_slurm_ends(boot, mode):
    code, said = prove(boot(f"Mode={mode}", {"ProctrackType": "proctrack/cgroup"}))
    assert code == 0 and re.fullmatch("ok: the plugin tracked .*\nok: .*epilog ran .*\nok: .*Slurm ends such.*", said)


@pytest.mark.parametrize(
    ("settings", "slurm", "sudoer"), [("ExemptUsers=@root", {}, "ana"), ("", {"DisableRootJobs": "yes"}, "")]
)
def test_where_roots_job_will_not_do_it_is_anothers(boot, settings, slurm, sudoer):
    cluster = boot(settings, slurm)
    assert is_proved(prove(cluster, SUDO_USER=sudoer))
    assert {leak["user"] for leak in cluster.log("leak")} == {sudoer or "nobody"}


def test_a_hook_behind_a_script_that_cannot_be_followed_is_settled_either_way(boot):
    def prepare(node):
        node.write("/etc/slurm/site", '#!/bin/sh\n[ ! -e /run/part ] || "$(cat /run/part)"\n', 0o755)

    cluster, command = boot("Mode=audit", {"Prolog": "/etc/slurm/site"}, prepare=prepare), doctor_with("hooks")
    done = cluster.run(f"{command} --prove", "root")
    assert done.code == 1 and "gpuleash's prolog did not run" in done.out
    cluster.write("/run/part", f"{cluster.hooks}/prolog")
    assert cluster.ok(f"{command} --prove", "root").endswith("All is well.")


def test_a_node_outside_the_default_partition_is_proved(boot):
    cluster = boot(lines="PartitionName=other Nodes=node2", nodes=2)
    cluster.ok("scontrol update PartitionName=gpu Nodes=node1", "root")
    assert is_proved(prove(cluster.nodes[1]))


def test_a_device_that_may_be_anothers_is_opened_only_on_an_empty_node(boot):
    cluster = boot("Devices=/dev/nvidia3")
    cluster.ok("rm /dev/nvidiactl /dev/kfd", "root")
    job = cluster.allocate()
    proof = start(cluster)
    until(lambda: "Resources" in cluster.ok("squeue -h -o %r"), "the proof's job to wait")
    assert not cluster.run(LEAKS).out
    cluster.ok(f"scancel {job}")
    assert proof.wait().code == 0, proof.out


SKIP_STEPS = '[[ $SLURM_SCRIPT_CONTEXT = gpuleash:* ]] || exec $hook "$@"'
ONLY_NOTE = '[[ $SLURM_SCRIPT_CONTEXT = *_slurmd ]] || exec $hook "$@"; touch /run/gpuleash/epilog.ran'
BROKEN = {
    "no step is swept": ("epilog", SKIP_STEPS, "the plugin did not end"),
    "the epilog ends nothing": ("epilog", ONLY_NOTE, "the Epilog did not end"),
    "the epilog is skipped": ("epilog", ONLY_NOTE.partition(";")[0], "gpuleash's epilog did not run"),
    "the prolog is skipped": ("prolog", ONLY_NOTE.partition(";")[0], "gpuleash's prolog did not run"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_the_part_that_fails_is_named(cluster, case):
    script, body, expected = BROKEN[case]
    stand_in(cluster, script, body)
    code, said = prove(cluster)
    assert code == 1 and said.count("error: ") == 1 and f"error: {expected}" in said


def test_without_the_shim_it_fails_even_though_the_epilog_works(cluster):
    cluster.write("/etc/slurm/plugstack.conf", "")
    code, said = prove(cluster, "ana")
    assert code == 1 and "error: the plugin did not track" in said


REFUSED = {
    "drained": ("scontrol update NodeName=node1 State=DRAIN Reason=fan", "node1 is DRAIN"),
    "no device": ("rm /dev/nvidia* /dev/kfd", "no device"),
    "would drain": ("sed -i 's|^Epilog=.*|Epilog=/none|' /etc/slurm/slurm.conf", "a job would drain this node"),
    "would preempt": ("salloc --no-shell; printf '%s\\n' $PREEMPT >>/etc/slurm/slurm.conf", "could preempt"),
    "partition closed": ("scontrol update PartitionName=gpu State=INACTIVE", "sbatch failed"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_no_job_is_submitted_that_could_not_run_or_could_do_harm(cluster, case):
    change, expected = REFUSED[case]
    cluster.ok(change, "root", PREEMPT="PreemptType=preempt/partition_prio PreemptMode=CANCEL")
    code, said = prove(cluster, "ana")
    assert code == 1 and expected in said and "proof" not in cluster.ok("squeue -h -t all -o %j")


@pytest.mark.parametrize("settings", ["Mode=off", "PartitionName=gpu Mode=off"])
def test_mode_off_proves_nothing(boot, settings):
    code, said = prove(boot(settings))
    assert code == 1 and "nothing was proved: Mode=off" in said


def interrupt(cluster, proof, name):
    cluster.kill(cluster.pid("doctor"), name)
    assert proof.wait().code != 0 and "Traceback" not in proof.err


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "KILL"])
def test_an_interrupted_proof_leaves_nothing_even_where_gpuleash_ends_nothing(cluster, name):
    stand_in(cluster, "epilog", "touch /run/swept")
    proof = start(cluster)
    cluster.wait_file("/run/swept")
    assert len(cluster.ok(LEAKS).split()) >= 3
    interrupt(cluster, proof, name)
    if name == "KILL":  # It cannot wait for them.
        until(lambda: not cluster.run(f"{LEAKS}; squeue -h").out, "the job and its leaks to go")
    assert not cluster.run(f"{LEAKS}; squeue -h").out


def test_an_interrupted_proof_takes_only_its_own_job_out_of_the_queue(cluster):
    job = cluster.allocate("root", "--exclusive")
    proof = start(cluster)
    until(lambda: cluster.ok("squeue -h -t PENDING"), "the proof's job")
    interrupt(cluster, proof, "TERM")
    assert cluster.ok("squeue -h -o %A") == str(job)


def test_a_job_that_cannot_start_is_given_up_with_slurms_reason(cluster):
    cluster.ok("scontrol update PartitionName=gpu State=DOWN", "root")
    code, said = prove(cluster, command=doctor_with(QUEUE_SECONDS=10))
    assert code == 1 and "did not start" in said and "PartitionDown" in said
