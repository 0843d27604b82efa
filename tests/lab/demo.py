"""`make demo`: the same cancelled job on a real Slurm cluster, without gpuleash and with it."""

import contextlib
import sys

from lab.cluster import Cluster
from lab.node import GPUS
from lab.nvml import add_nvml, steer
from lab.product import Product

WORKERS = 126
EVERY_GPU = ",".join(map(str, range(GPUS)))
PROBE = f"""for gpu in $(seq 0 {GPUS - 1}); do
    flock -xn /dev/nvidia$gpu echo GPU $gpu: free || echo GPU $gpu: PINNED
done"""


def show(text):
    print("".join(f"    {line}\n" for line in text.splitlines()), end="", flush=True)


def cancel_a_job(product, leash):
    """Returns whether the next job finds its GPUs free."""
    print(f"\n== Slurm with proctrack/linuxproc, {'with' if leash else 'without'} gpuleash ==", flush=True)
    with Cluster(product, "", leash=leash, prepare=add_nvml) as cluster:
        trainer = f"hold trainer --attached --gpu {EVERY_GPU} --workers {WORKERS} >/dev/null 2>&1"
        job = cluster.submit(f"srun sh -c '{trainer}; sleep 600'", options=f"--gres=gpu:{GPUS}")
        pid = cluster.pid("trainer")
        steer(cluster, **{f"blames{gpu}": pid for gpu in range(GPUS)})
        print(f"ana's job {job} has a trainer and {WORKERS} workers on {GPUS} stand-in GPUs.")
        print("The trainer crashes, and ana cancels the job.", flush=True)
        cluster.kill(pid)
        cluster.ok(f"scancel {job}")
        cluster.wait_gone(job)
        if leash:
            print("The job's output:")
            show("\n".join(line for line in cluster.read(f"slurm-{job}.out").splitlines() if "gpuleash" in line))
        print("ben's job comes next, and finds:")
        found = cluster.ok(f'srun -Q --gres=gpu:{GPUS} sh -c "$PROBE"', "ben", PROBE=PROBE)
        show(found)
        print(f"Workers still on the node: {cluster.run('pgrep -c pt_data_worker').out}")
        print("$ gpuleash status")
        show(cluster.run("gpuleash status", "root", COLUMNS=110).out)
        return "PINNED" not in found


def main():
    with contextlib.closing(Product()) as product:
        without, with_leash = cancel_a_job(product, leash=False), cancel_a_job(product, leash=True)
    if without or not with_leash:
        sys.exit("\nThe GPUs should have been pinned the first time, and free the second.")
    print("\nPinned without gpuleash, free with it. Both clusters are gone, and this machine's Slurm was not touched.")


if __name__ == "__main__":
    main()
