"""One task of a step dies while another runs."""

import pytest

from lab.node import MINORS
from lab.waiting import until

RANKS = f"""if [ $SLURM_PROCID = 0 ]; then hold helper --gpu none; hold worker; await go; {{end}}
else hold other --gpu {MINORS[1]}; await finish; fi"""


def start(cluster, end, options=""):
    client = cluster.start(f'srun -n 2 --gres=gpu:2 {options} sh -c "$RANKS"', RANKS=RANKS.format(end=end))
    cluster.pid("worker"), cluster.pid("other")
    cluster.write("go", "")
    return client


def wait_for_one_task_to_exit(cluster):
    until(lambda: cluster.run("pgrep -fc '^/usr/bin/sh -c if'").out == "1", "task 0 to be gone")


@pytest.mark.parametrize("end", ["kill -KILL $$", "exit 1"])
def test_its_gpu_holders_go_and_the_other_tasks_stay(cluster, end):
    client = start(cluster, end)
    cluster.wait_free(0)
    assert cluster.untouched("other")
    assert cluster.untouched("helper")
    until(lambda: "gpuleash: ending 1 process that task 0 on node1 of step 1.0 left behind" in client.err, "the line")


@pytest.mark.parametrize(("end", "options"), [("exit 0", ""), ("exit 1", "--gpuleash=job")])
def test_after_a_normal_exit_or_with_gpuleash_job_they_stay(cluster, end, options):
    start(cluster, end, options)
    wait_for_one_task_to_exit(cluster)
    cluster.run_empty_job()
    cluster.ok("gpuleash reap", "root")
    assert cluster.untouched("worker")
    cluster.write("finish", "")
    assert cluster.next_job_finds_gpus_free()


def test_a_rank_that_waits_on_the_dead_ones_socket_goes_on(cluster):
    ranks = """if [ $SLURM_PROCID = 0 ]; then exec 8>link; hold rank --attached --workers 4 & wait $!
    else cat link; echo released; fi"""
    client = cluster.start('mkfifo link; srun -n 2 sh -c "$RANKS"', RANKS=ranks)
    cluster.kill(cluster.pid("rank"))
    assert client.wait().out == "released"
