"""A rank with a DataLoader. After some steps it writes NAME.json, and waits to be killed."""

import argparse
import multiprocessing
import os
import signal
import time

import torch
from context import publish, take

from gpuleash import leash

STEPS, BATCH, WIDTH, WORKERS = 8, 4, 16, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name")
parser.add_argument("mib", type=int)
parser.add_argument("--close-gpu-in-forks", action="store_true")
args = parser.parse_args()
rank = os.getpid()


class Samples(torch.utils.data.Dataset):
    """The bytes go through a pipe, and are more than it holds."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        while index >= STEPS * BATCH and os.getppid() == rank:  # So the rank dies with batches under way.
            time.sleep(0.05)
        return torch.full((WIDTH,), float(index)), os.urandom(1 << 16)


if args.close_gpu_in_forks:
    leash.close_gpu_in_forks()
take(args.mib)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_num_threads(1)
backend = "nccl" if device.type == "cuda" else "gloo"
torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
model, total, pinned = torch.nn.Linear(WIDTH, 1).to(device), torch.zeros(1, device=device), True
torch.distributed.all_reduce(total)  # NCCL opens every GPU at its first use, and the workers are to inherit them.

loader = torch.utils.data.DataLoader(
    Samples(), BATCH, num_workers=WORKERS, pin_memory=True, multiprocessing_context="fork"
)
batches = iter(loader)
for _ in range(STEPS):
    samples, _bytes = next(batches)
    pinned &= samples.is_pinned()
    samples = samples.to(device, non_blocking=True)
    model(samples).square().mean().backward()
    total += samples.sum()
torch.distributed.all_reduce(total)
publish(
    args.name,
    workers=[worker.pid for worker in multiprocessing.active_children()],
    device=device.type,
    pinned=pinned,
    intact=total.item() == WIDTH * sum(range(STEPS * BATCH)),
    torch=torch.__version__,
)
signal.pause()
