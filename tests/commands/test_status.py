import json
import os
import pty
import re

import pytest

from cluster.scenes import wait_sweeps
from lab import nvml
from lab.files import program_text


def status(node, user="root"):
    return json.loads(node.ok("gpuleash status --json", user))


def on_a_terminal(node, script, **env):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen:
        running = node.start(f"stty cols 40; {script}; echo THE-END", "root", terminal=theirs, **env)
        shown = b""
        while b"THE-END" not in shown:
            shown += screen.read(4096)
        running.wait()
        os.close(theirs)
    return shown.decode()


@pytest.fixture
def leaking(boot):
    """Job 1's rank is dead, and its 126 workers hold GPUs 0 and 1. Ben's job 2 runs on GPU 2."""
    cluster = boot("Mode=audit")
    cluster.ok("srun --gres=gpu:2 hold rank --workers 126 --gpu 0,1")
    cluster.wait_gone()
    cluster.kill(cluster.pid("rank"))
    cluster.wait_dead(cluster.pid("rank"))
    cluster.submit("hold live --attached --gpu 2", "ben")
    cluster.pid("live")
    return cluster


def test_workers_are_one_row_under_the_dead_pid_that_nvml_lists(leaking):
    document = status(leaking)
    (workers,), (live,) = document["gpus"][0]["holders"], document["gpus"][2]["holders"]
    assert workers.items() >= {"count": 126, "user": "ana", "job": 1, "step": "0", "verdict": "end"}.items()
    assert len(set(workers["pids"])) == 126 and all(map(leaking.alive, workers["pids"]))
    assert workers["rss_mib"] > 126 and workers["age_seconds"] >= 0
    assert live.items() >= {"pid": leaking.pid("live"), "job": 2, "step": "batch", "reason": "step-live"}.items()
    assert document["gpus"][0]["blamed"] == [{"pid": leaking.pid("rank"), "mib": 4096, "alive": False}]
    assert document["gpus"][0]["used_mib"] >= 4096 > document["gpus"][3]["used_mib"]
    assert (document["leftovers"], document["complete"], document["gpus"][3]["holders"]) == (126, True, [])

    shown = leaking.ok("gpuleash status", "root")
    row = rf"^ +{workers['pid']} +126 +pt_data_worker +ana +1 +0 +\w+ +[\d.]+ .iB +end +its job is over$"
    assert len(re.findall(row, shown, re.MULTILINE)) == 2
    assert f"NVML lists pid {leaking.pid('rank')} for 4096 MiB, but it is dead" in shown
    assert "Mode=audit" in shown and len(shown.splitlines()) < 24


def test_what_runs_under_a_live_step_is_its_own_whatever_its_mark(cluster):
    job = cluster.submit("env -i $(command -v hold) bare --attached --mark -1")
    cluster.pid("bare")
    (holder,) = status(cluster)["gpus"][0]["holders"]
    assert holder.items() >= {"job": job, "step": "batch", "verdict": "spare", "row": 2}.items()


def test_it_changes_nothing_even_where_a_sweep_would_kill(boot):
    cluster = boot("Mode=audit")
    cluster.ok("srun hold left")
    cluster.wait_gone()
    wait_sweeps(cluster)
    cluster.configure("MetricsFile=/var/log/gpuleash.prom")
    cluster.ok("cd /run/gpuleash/jobs; sed 's|^space=.*/|space=earlier-boot/|' 1.node1 >7.node1", "root")
    files = "find /run/gpuleash /var/log/gpuleash* -printf '%p %s %T@\\n'"
    before = cluster.ok(files, "root")
    assert status(cluster)["leftovers"] == 1
    assert "`gpuleash reap` ends them" in cluster.ok("gpuleash status", "root")
    assert cluster.ok(files, "root") == before
    assert cluster.untouched("left")


def test_a_user_sees_their_own_and_is_told_what_is_hidden(leaking):
    own = status(leaking, "ana")
    assert own["gpus"][0]["holders"][0]["count"] == 126
    assert not own["complete"] and own["gpus"][2]["holders"] == []
    assert any(leaking.pid("live") in group["pids"] and group["job"] == 2 for group in own["unseen"])
    shown = leaking.ok("gpuleash status", "cleo")
    assert f"pid {leaking.pid('live')} for 4096 MiB. That is a process of user ben, step 2.batch" in shown
    assert "Cannot see 126 processes of user ana, step 1.0" in shown
    assert "without root" in shown and not re.search("no holder$", shown, re.MULTILINE)


def test_a_hidden_pid_is_not_called_dead(node):
    node.ok("hold theirs", "ben")
    nvml.add_nvml(node, blames0=node.pid("theirs"))
    node.ok("mount -o remount,hidepid=2 /proc", "root")
    assert status(node, "ana")["gpus"][0]["blamed"][0]["alive"] is None
    assert "dead, or hidden" in node.ok("gpuleash status", "ana")


def test_a_user_who_may_not_read_the_settings_still_gets_a_status(node):
    node.write("/etc/slurm/gpuleash.conf", "Mode=audit", 0o600)
    assert "by the default settings" in node.ok("gpuleash status", "ana")


def test_it_works_with_no_slurm_and_no_nvml(node):
    nvml.remove_nvml(node)
    node.ok("hold plain --bare --gpu 3; hold control --gpu nvidiactl; hold amd --gpu kfd; hold idle --gpu none")
    document = status(node)
    assert [gpu["gpu"] for gpu in document["gpus"]] == list(range(8))
    assert document["gpus"][3]["holders"][0].items() >= {"pid": node.pid("plain"), "verdict": "report"}.items()
    assert document["gpus"][3]["used_mib"] is None and "not installed" in document["nvml_problem"]
    assert [row["pid"] for row in document["other_holders"]] == [node.pid("control"), node.pid("amd")]
    assert "/dev/kfd, /dev/nvidiactl" in node.ok("gpuleash status", "root")
    assert not node.exists("/run/gpuleash") and not node.exists("/var/log/gpuleash.jsonl")


def test_a_node_with_no_gpu_says_so(node):
    nvml.remove_nvml(node)
    assert "has no /dev/nvidia0" in node.ok("rm /dev/nvidia* /dev/kfd; gpuleash status", "root")


def test_memory_that_only_a_daemon_could_hold_is_pointed_out(node):
    nvml.add_nvml(node, stuck1=3000, held1=0, memory_error2=15)
    node.ok("hold persistenced --bare --gpu 1", "gpud")
    shown = node.ok("gpuleash status", "root")
    assert len(re.findall(r"30\d\d MiB are in use, and no user", shown)) == 1
    assert re.search("GPU 4: .*fallen off the bus", shown)


HELPER_ENDS_ONCE_IT_IS_READ = program_text(__file__, "helper_ends_once_it_is_read.py")


def test_a_sweeps_nvml_helper_that_ends_during_the_scan_is_not_taken_for_a_stray(node):
    node.ok("hold helper", "root")
    assert node.ok(f'python -c "$CODE" {node.pid("helper")}', "root", CODE=HELPER_ENDS_ONCE_IT_IS_READ) == "system"


def test_a_hung_nvml_and_a_stopped_controller_do_not_hang_it(cluster):
    nvml.add_nvml(cluster, hang=1)
    cluster.ok("SLURM_JOB_ID=77 hold orphan")
    cluster.kill(cluster.daemon("slurmctld"), "STOP")
    document = json.loads(cluster.ok("gpuleash status --json | cat", "root"))
    assert document["gpus"][0]["holders"][0].items() >= {"job": 77, "verdict": "spare"}.items()
    assert "in time" in document["nvml_problem"]
    assert any("no answer from the controller" in notice for notice in document["notices"])


def test_a_wedged_process_neither_hangs_it_nor_hides_the_others(node):
    node.ok("stall-fs; hold healthy --gpu 1", "root")
    node.ok("hold wedged --gpu none")
    pid = node.pid("wedged")
    node.ok(f"for file in /proc/{pid}/{{,task/{pid}/}}maps; do mount --bind /run/stall/file $file; done", "root")
    try:
        document = json.loads(node.ok("gpuleash status --json | cat", "root"))
    finally:
        node.kill(int(node.read("/run/stall.pid")))
    assert [(group["pid"], group["cause"]) for group in document["unseen"]] == [(pid, "reading it hangs")]
    assert document["gpus"][1]["holders"][0]["pid"] == node.pid("healthy") and not document["complete"]


@pytest.mark.parametrize(
    ("name", "shown"),
    [("[red]x[/b]", "[red]x[/b]"), (r"\e[2Ja\nb", r"\x1b[2Ja\nb"), (":bomb:", ":bomb:"), (r"\xff\xfe", r"\xff\xfe")],
)
def test_a_users_text_stays_text(node, name, shown):
    node.ok(f"hold odd --comm $'{name}'")
    for output in (node.ok("gpuleash status", "root"), on_a_terminal(node, "gpuleash status")):
        assert shown in output and "\x1b[2J" not in output


def test_a_name_that_the_locale_cannot_encode_is_spelled_out(node):
    node.ok("hold odd --comm 訓練")
    assert r"\u8a13" in node.ok("gpuleash status", "root", PYTHONIOENCODING="ascii")


def test_colour_is_for_terminals_only_and_a_narrow_one_loses_nothing(node):
    node.ok("hold plain")
    coloured = on_a_terminal(node, "gpuleash status")
    assert (
        "\x1b[33mreport" in coloured
        and "nothing shows that its run is over" in coloured
        and "job" not in coloured.lower()
    )
    assert "\x1b" not in on_a_terminal(node, "gpuleash status", NO_COLOR=1)
    assert "\x1b" not in on_a_terminal(node, "gpuleash status | cat", FORCE_COLOR=1)
