import pytest

from gpuleash.node import slurmconf


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("KillWait=120", 120),
        ("KillWait=0", 0),
        ("killwait = 90  # For checkpoints.", 90),
        ("KillWait=10\nKillWait=45", 45),
        ("Include timers.conf", 300),
        ("#KillWait=120", 30),
        ("KillWait=", 30),
        ("KillWait=soon", 30),
        ("KillWait=-1", 30),
        ("KillWait=99999999", 30),
    ],
)
def test_kill_wait_is_what_slurm_conf_says_or_slurms_default(tmp_path, text, seconds):
    (tmp_path / "timers.conf").write_text("KillWait=300\n")
    (tmp_path / "slurm.conf").write_text(f"ClusterName=lab\n{text}\n")
    assert slurmconf.site(str(tmp_path / "slurm.conf"), "n1").kill_wait == seconds


def test_without_a_file_it_is_slurms_default(tmp_path):
    assert slurmconf.site(None, "n1").kill_wait == slurmconf.site(str(tmp_path / "missing"), "n1").kill_wait == 30
