"""MPS, against a script that speaks the control daemon's protocol. No real daemon has been tried."""

import pytest

from lab.files import program_text

CONTROL = program_text(__file__, "mps_control.sh")
AS_ANA = "setpriv --reuid ana --regid ana --clear-groups"


@pytest.fixture
def cluster(boot):
    cluster = boot("GraceSeconds=1 Unowned=reap")
    cluster.ok("mount -t tmpfs -o mode=755 lab /usr/local/sbin; pwd >/tmp/home", "root")
    cluster.write("/usr/local/sbin/nvidia-cuda-mps-control", CONTROL, 0o755)
    # As in Slurm's example Prolog: root's daemon runs a server with the job's uid and the job's SLURM_JOB_ID.
    daemon = f"printf nvidia-cuda-mps >/proc/$$/comm; {AS_ANA} hold server --attached --gpu 1 --comm nvidia-cuda-mps; :"
    cluster.ok('setsid -f sh -c "$RUN"', "root", RUN=daemon, SLURM_JOB_ID=1, CUDA_MPS_PIPE_DIRECTORY="/tmp/mps0")
    cluster.pid("server")
    return cluster


def leak_a_client(cluster, how="--stubborn"):
    cluster.complete(f"hold leak {how}; (cat leak.pid; echo; echo 31000) >/tmp/clients")


def test_a_client_is_ended_through_its_daemon_between_sigterm_and_sigkill_and_the_server_stays(cluster):
    leak_a_client(cluster)
    assert cluster.read("/tmp/asked").split() == ["/tmp/mps0", "4242", str(cluster.pid("leak")), "TERM"]
    assert not cluster.pinned(0)
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("server")


def test_a_client_that_saves_on_sigterm_keeps_its_gpu_to_do_so(cluster):
    leak_a_client(cluster, "--saves 0.1")
    assert cluster.exists("leak.saved") and not cluster.exists("/tmp/asked")


def test_a_client_that_sigterm_would_kill_is_ended_through_its_daemon_first(cluster):
    leak_a_client(cluster, "--exec /bin/sleep 900")
    assert str(cluster.pid("leak")) in cluster.read("/tmp/asked").split()
    assert [event["signal"] for event in cluster.log("signal")] == ["SIGTERM"]


def test_a_client_is_left_alone_if_the_admin_sets_audit_while_its_daemon_is_asked(cluster):
    brake = "get_client_list) echo Mode=audit >/etc/slurm/gpuleash.conf;"
    cluster.write("/usr/local/sbin/nvidia-cuda-mps-control", CONTROL.replace("get_client_list)", brake), 0o755)
    leak_a_client(cluster, "--exec /bin/sleep 900")
    assert cluster.read("/etc/slurm/gpuleash.conf") == "Mode=audit\n"
    assert cluster.pinned(0) and not cluster.exists("/tmp/asked") and not cluster.log("signal")
    assert "gpuleash: ended" not in cluster.read("slurm-1.out")


def test_a_daemon_that_hangs_does_not_save_the_client(cluster):
    cluster.write("/tmp/hangs", "")
    leak_a_client(cluster)
    assert not cluster.pinned(0)
    assert "did not answer in time" in cluster.log("mps")[0]["message"]
