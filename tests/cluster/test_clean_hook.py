"""What a hook does on a clean node, as strace sees it."""

import re

import pytest


@pytest.mark.parametrize("script", ["prolog", "epilog"])
def test_it_lists_proc_once_and_leaves_live_jobs_the_network_and_heavy_imports_alone(cluster, script):
    cluster.submit("hold orphan; srun hold task --attached --workers 3")
    live = cluster.pid("orphan"), cluster.pid("task")
    hook = f"env -i SLURM_JOB_ID=77 SLURM_SCRIPT_CONTEXT={script}_slurmd SLURMD_NODENAME=node1 {cluster.hooks}/{script}"
    cluster.ok(f"strace -fy -o trace {hook}", "root")
    trace = cluster.read("trace")
    assert len(re.findall(r'open\w*\(.*"/proc", ', trace)) == 1
    assert f"/proc/{live[0]}/limits" in trace
    assert f"/proc/{live[1]}/limits" not in trace  # Its slurmstepd's list of children accounts for it.
    assert not re.search(rf"/proc/({live[0]}|{live[1]})\b.*(fd|maps|environ)\b", trace)
    assert not re.search(r"connect\(|psutil|pynvml|pyslurm|squeue|scontrol|gpuleash/(__pycache__/)?cli", trace)


def test_a_step_that_leaves_nothing_starts_no_python(cluster):
    job = cluster.allocate()
    cluster.ok(f"srun --jobid={job} true")
    cluster.write("/run/counting", "#!/bin/sh\necho $SLURM_SCRIPT_CONTEXT >>/run/calls\n", 0o755)
    cluster.ok(f"for s in prolog epilog; do mount --bind /run/counting {cluster.hooks}/$s; done", "root")
    cluster.ok(f"srun --jobid={job} sh -c 'ls | cat'; srun --jobid={job} hold leak")
    cluster.wait_file("/run/calls")
    assert cluster.read("/run/calls") == "gpuleash:after-step\n"
