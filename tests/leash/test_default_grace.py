import pytest

SHOW = "python -c 'from gpuleash.leash.channel import choose_waits; print(choose_waits(None, None)[0])'"


@pytest.mark.parametrize(
    ("slurm", "settings", "grace"),
    [
        ("KillWait=120", "", 120),
        ("KillWait=3", "", 30),
        ("KillWait=120", "GraceSeconds=5", 5),
        ("KillWait=120", "GraceSeconds=soon", 120),
        ("KillWait=120", "GraceSeconds=5\nPartitionName=long GraceSeconds=200", 200),
        ("KillWait=120", "GraceSeconds=5\nPartitionName=other GraceSeconds=200", 5),
    ],
)
def test_it_follows_slurms_kill_wait_unless_the_settings_give_one(node, slurm, settings, grace):
    node.write("/etc/slurm/slurm.conf", slurm)
    node.configure(settings)
    assert float(node.ok(SHOW, SLURM_JOB_PARTITION="long")) == grace


def test_a_slurm_conf_that_cannot_be_read_gives_30(node):
    node.write("/etc/slurm/slurm.conf", "KillWait=120", 0o600)
    assert float(node.ok(SHOW)) == 30
