"""Ranks that pdsh starts over ssh, and a pane of a tmux that is older than the job. Neither has a job's mark."""

import time

import pytest

from lab.waiting import until

SLOW = 300  # Seconds.
EITHER_WAY = pytest.mark.parametrize("unowned", ["adopt", "report"])

# The node has a network of its own, with nothing in it but loopback.
SSHD = """
ListenAddress 127.0.0.1
HostKey /run/sshd/key
AuthorizedKeysFile /run/sshd/authorized
PidFile none
UsePAM no
PasswordAuthentication no
StrictModes no
"""
SSH = "-F /dev/null -i key -o BatchMode=yes -o UserKnownHostsFile=/run/sshd/known"


def start_sshd(cluster):
    cluster.write("/run/sshd/config", SSHD)
    cluster.ok("ssh-keygen -q -t ed25519 -N '' -f key")
    cluster.ok(
        """set -e; cp key.pub /run/sshd/authorized; cd /run/sshd; ssh-keygen -q -t ed25519 -N '' -f key
        echo "node1 $(cat key.pub)" >known; /usr/sbin/sshd -f /run/sshd/config""",
        "root",
    )
    until(lambda: cluster.run(f"ssh {SSH} node1 true").code == 0, "sshd to let ana in")


@EITHER_WAY
def test_ranks_that_pdsh_started_end_with_their_cancelled_job_and_a_login_does_not(leashed, unowned):
    leashed.configure(f"Unowned={unowned} GraceSeconds=2")
    start_sshd(leashed)
    remote = "PATH=$PATH; until python train.py >train.log 2>&1; do :; done"
    job = leashed.submit(f'pdsh -R ssh -w node1 "{remote}"', PDSH_SSH_ARGS_APPEND=SSH)
    rank = int(until(lambda: leashed.read("rank0.pid"), "the rank to train", SLOW))
    login = leashed.start(f'ssh {SSH} -tt node1 "PATH=$PATH; hold editor --attached --gpu none"')
    leashed.pid("editor")
    leashed.ok(f"scancel {job}")
    leashed.wait_gone(job)
    assert leashed.alive(rank) == leashed.pinned() == (unowned == "report")
    if unowned == "adopt":
        until(lambda: leashed.run("pgrep -f 'python trai[n].py'").code == 1, "the loop to end")
    assert leashed.untouched("editor") and login.code is None


@EITHER_WAY
def test_a_run_in_an_older_tmux_ends_with_its_job_and_the_panes_do_not(leashed, unowned):
    leashed.configure(f"Unowned={unowned} GraceSeconds=2")
    leashed.ok("tmux new-session -d -s work 'bash --norc'; tmux new-session -d 'hold older --attached --gpu 3'")
    leashed.pid("older")
    job, second = leashed.allocate(), int(time.time())
    until(lambda: time.time() > second + 1.1, "the controller's next second")
    leashed.ok(
        "tmux send-keys -t work 'python train.py' Enter; tmux new-session -d 'hold editor --attached --gpu none'"
    )
    rank = int(until(lambda: leashed.read("rank0.pid"), "the rank to train", SLOW))
    leashed.ok(f"scancel {job}")
    leashed.wait_gone(job)
    assert leashed.alive(rank) == leashed.pinned() == (unowned == "report")
    assert leashed.untouched("older") and leashed.untouched("editor")
    leashed.ok("tmux send-keys -t work 'touch typed' Enter; tmux has-session -t work")
    if unowned == "adopt":
        leashed.wait_file("typed")
