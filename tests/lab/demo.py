"""`make demo`: a cancelled job and a job array that leak, on a real Slurm cluster, without gpuleash and with it."""

import contextlib
import sys

from lab.cluster import Cluster
from lab.node import GPUS, MINORS, OWN_GPU
from lab.product import Product

WORKERS = 126
TRAIN = f"{OWN_GPU}; hold $0 --attached --gpu $minor --workers $1 >/dev/null 2>&1; sleep 600"
TASKS = 24
LEAK_A_FORK = 'act fork$SLURM_ARRAY_TASK_ID "gpu($minor); fork(); ready(); idle()"'
PROBE = f"""{OWN_GPU}; flock -xn /dev/nvidia$minor true && found=free || found=PINNED
echo "index $CUDA_VISIBLE_DEVICES, /dev/nvidia$minor: $found"
"""


def show(text):
    print("".join(f"    {line}\n" for line in text.splitlines()), end="", flush=True)


def cancel_a_job(product, leash):
    """Returns whether the next job finds its GPU free, and whether the job beside it was left alone."""
    print(f"\n== Slurm with proctrack/linuxproc, {'with' if leash else 'without'} gpuleash ==", flush=True)
    with Cluster(product, "", leash=leash) as cluster:
        other = cluster.submit('srun bash -c "$TRAIN" other 0', TRAIN=TRAIN)
        cluster.pid("other")
        job = cluster.submit(f'srun bash -c "$TRAIN" trainer {WORKERS}', TRAIN=TRAIN)
        pid = cluster.pid("trainer")
        print(f"ana's job {other} trains on index 0. Her job {job} has a trainer and {WORKERS} workers on index 1.")
        print(f"The trainer of job {job} crashes, and ana cancels that job.", flush=True)
        cluster.kill(pid)
        cluster.ok(f"scancel {job}")
        cluster.wait_gone(job)
        if leash:
            print("The job's output:")
            show("\n".join(line for line in cluster.read(f"slurm-{job}.out").splitlines() if "gpuleash" in line))
        print("ben's job comes next, and finds:")
        found = cluster.ok('srun -Q --gres=gpu:1 bash -c "$PROBE"', "ben", PROBE=PROBE)
        show(found)
        print(f"Workers still on the node: {cluster.run('pgrep -c pt_data_worker').out}")
        spared = cluster.untouched("other")
        print(f"The trainer of job {other} {'runs on, with no signal' if spared else 'was HARMED'}.")
        print("$ gpuleash status")
        show(cluster.run("gpuleash status", "root", COLUMNS=110).out)
        return "PINNED" not in found, spared


def run_an_array(product, leash):
    """Returns how many of its tasks started on a pinned GPU."""
    print(f"\n== An array of {TASKS} tasks that each leave an idle fork, {'with' if leash else 'without'} gpuleash ==")
    with Cluster(product, "", leash=leash) as cluster:
        options = f"--array=1-{TASKS} --gres=gpu:1 -o found --open-mode=append"
        cluster.submit(f"{PROBE}sleep $((SLURM_ARRAY_TASK_ID % 3)); {LEAK_A_FORK}", options=options)
        cluster.wait_gone()
        pinned = cluster.read("found").count("PINNED")
    print(f"Of the {TASKS - GPUS} tasks that followed another on its GPU, {pinned} found it pinned.", flush=True)
    return pinned


def main():
    print(f"The node has {GPUS} stand-in GPUs. Slurm's indexes stand for /dev/nvidia{', '.join(map(str, MINORS))}.")
    print("As under NCCL, each trainer has all of them open, and memory on its own alone.")
    with contextlib.closing(Product()) as product:
        without, with_leash = cancel_a_job(product, leash=False), cancel_a_job(product, leash=True)
        pinned = [bool(run_an_array(product, leash)) for leash in (False, True)]
    if (without, with_leash, pinned) != ((False, True), (True, True), [True, False]):
        sys.exit("\nThe GPU should have been pinned the first time, free the second, and the other job unharmed.")
    print("\nPinned without gpuleash, free with it. The clusters are gone, and this machine's Slurm was not touched.")


if __name__ == "__main__":
    main()
