"""Root with only what a container gets by default."""

import pytest

from cluster.scenes import act, wait_sweeps
from lab.node import IMPORT_CUDA_RANK

DEFAULT = "chown dac_override fowner fsetid kill setgid setuid setpcap net_bind_service net_raw sys_chroot mknod"
IN_A_CONTAINER = "setpriv --bounding-set -all," + ",".join(f"+{name}" for name in DEFAULT.split())
UNDUMPABLE = f"""
{IMPORT_CUDA_RANK}, ctypes, time
cuda_rank.begin(1)
ctypes.CDLL(None).prctl(4, 0)
open("hidden.pid", "w").write(str(os.getpid()))
time.sleep(900)
"""


@pytest.fixture
def cluster(boot):
    return boot(slurmd=f"{IN_A_CONTAINER} slurmd")


def test_a_steps_holders_are_still_found(cluster):
    cluster.complete("srun hold leak --stubborn; srun flock -xn /dev/nvidia0 true")
    assert cluster.log("leak")[0]["gpus"] == [0]


def test_what_cannot_be_read_is_said_and_its_mark_ends_it_with_its_job(cluster):
    cluster.write("hide.py", UNDUMPABLE)
    job = cluster.submit(
        "srun sh -c 'setsid -f python3 hide.py >/dev/null 2>&1; await hidden.pid'; touch ran; await go"
    )
    cluster.wait_file("ran")
    assert f"such as pid {cluster.pid('hidden')}: permission denied" in cluster.notices()
    assert cluster.pinned(1)
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert not cluster.pinned(1)


@pytest.mark.parametrize("hides", ["pass", "import ctypes; ctypes.CDLL(None).prctl(4, 0)"], ids=["plain", "undumpable"])
def test_a_server_stays_for_a_client_whose_fds_root_may_not_read(cluster, hides):
    first = cluster.submit(act("server", "detach(); gpu(); listen('socket'); ready(); idle()") + "; await go")
    cluster.submit(act("client", f"until('server.pid'); call('socket'); {hides}; ready(); idle()"))
    cluster.pid("client")
    cluster.write("go", "")
    cluster.wait_gone(first)
    wait_sweeps(cluster)
    assert cluster.untouched("server")
