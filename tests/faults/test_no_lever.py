"""An ordinary user can get nobody else's process signalled, no node drained, and nothing of root's written."""

import json

import pytest

FORGOTTEN = 9999


def test_another_users_mark_counts_for_nothing(cluster):
    job = cluster.submit("ulimit -Sx >mark; hold leak; await go")
    cluster.pid("leak")
    cluster.ok("hold borrower --gpu 1 --mark $(cat mark); touch go", "ben")
    cluster.wait_gone(job)
    assert not cluster.pinned(0)
    assert cluster.untouched("borrower")


def test_a_forged_environment_condemns_only_its_forger(cluster):
    cluster.ok("hold forger", "ben", SLURM_JOB_ID=FORGOTTEN)
    cluster.complete(f"srun env SLURM_JOB_ID={cluster.bystander} SLURM_JOB_UID=6001 GPULEASH_STEP=1 hold leak", "ben")
    assert not cluster.alive(cluster.pid("leak"))


def test_a_user_who_runs_the_hook_as_slurmd_would_changes_nothing(cluster):
    before = cluster.records()
    done = cluster.run(f"{cluster.hooks}/epilog", SLURM_JOB_ID=cluster.bystander, SLURM_SCRIPT_CONTEXT="epilog_slurmd")
    assert "not known to be over" in done.err
    assert cluster.records() == before


def test_a_file_named_like_a_gpu_is_no_gpu_and_drains_nothing(boot):
    cluster = boot("GraceSeconds=1 KillWaitSeconds=1 Scope=all", prepare=lambda node: node.ok("stall-fs", "root"))
    cluster.complete("mkdir dev; touch dev/nvidia0; hold stuck --stuck --gpu none 7<dev/nvidia0")
    assert [event["gpus"] for event in cluster.log("survivor")] == [[]]


def test_a_name_stays_text(cluster):
    name = r"$'\e[2J\n\xff\"$(id)'"
    cluster.configure("Mode=audit")
    cluster.complete(f"hold leak --comm {name}")
    shown = cluster.ok("gpuleash reap --dry-run", "root")
    assert r'\x1b[2J\n\xff"$(id)' in shown and "\x1b" not in shown
    assert json.dumps(cluster.log(), ensure_ascii=False).encode()  # A lone surrogate would not encode.
    assert '\x1b[2J\n\\xff"$(id)' in [entry["name"] for entry in cluster.log("verdict")]


@pytest.mark.parametrize("weaken", ["chmod o+w gpuleash.conf", "chmod 777 ."])
def test_settings_that_a_user_can_write_are_refused(cluster, weaken):
    cluster.configure("Unowned=reap")
    cluster.ok(f"cd /etc/slurm; {weaken}", "root")
    cluster.ok("hold login", "ben")
    cluster.run_empty_job("cleo")
    assert cluster.untouched("login")
    assert "a user can write to" in cluster.notices()


def test_a_record_that_a_user_could_write_is_refused(cluster):
    cluster.ok("chmod 777 /run/gpuleash/steps", "root")
    cluster.ok("cd /run/gpuleash/steps; sed -i 's/^ended=0/ended=1/; s/^keep=1/keep=0/' *", "ben")
    assert "the records are ignored" in cluster.ok("gpuleash health", "root")
    cluster.ok("chmod 755 /run/gpuleash/steps", "root")
    assert "not a file that only root can write" in cluster.ok("gpuleash health", "root")


@pytest.mark.parametrize("plant", ["mkdir /tmp/out; ln -s /run/secret/file /tmp/out/", "ln -s /run/secret /tmp/out"])
@pytest.mark.parametrize("key", ["LogFile", "MetricsFile"])
def test_root_follows_no_symlink_of_a_users(cluster, key, plant):
    cluster.write("/run/secret/file", "precious")
    cluster.ok(plant)
    cluster.configure(f"GraceSeconds=1 {key}=/tmp/out/file")
    cluster.complete("hold leak")
    assert not cluster.pinned()
    assert cluster.read("/run/secret/file") == "precious"
