"""A PyTorch training loop. Rank N uses GPU N (N + 2 after a restart). It writes rankN.pid and rankN.workers"""

import argparse
import itertools
import multiprocessing
import os
import signal
import threading
import time

import torch
import torch.distributed as dist
from stand_in import open_gpu, publish

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--ddp", action="store_true")
parser.add_argument("--tensors-only", action="store_true", help="no batch fills the pipe, so no worker gets stuck")
parser.add_argument("--shm-files", action="store_true", help="share tensors through torch_shm_manager")
parser.add_argument("--saves-on", type=signal.Signals.__getitem__, help="write checkpoint.pt after this signal")
parser.add_argument("--shrugs-off", action="store_true", help="go on saving after SIGTERM")
parser.add_argument("--shards", type=int, default=6, help="of the checkpoint, each with a pause of a second")
parser.add_argument("--same-gpu", action="store_true", help="also after a restart")
args = parser.parse_args()
rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
name = f"rank{rank}" + (f"-restart{attempt}" if attempt else "")
stopping = False


class Samples(torch.utils.data.IterableDataset):
    """Tensors go through shared memory. The raw bytes go through a pipe, and are more than it holds."""

    def __iter__(self):
        while True:
            yield torch.randn(16), b"" if args.tensors_only else os.urandom(1 << 16)


def stop(number, frame):
    global stopping
    stopping = True
    # In many trainers, a further SIGTERM loses the checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN if args.shrugs_off else signal.SIG_DFL)


def leave_signals_to_the_rank(worker):
    if args.saves_on:
        signal.signal(args.saves_on, signal.SIG_IGN)
    if args.shrugs_off:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def join_group():
    if "RANK" in os.environ:
        store = dist.FileStore(f"group{attempt}", int(os.environ["WORLD_SIZE"]))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
    else:
        dist.init_process_group(
            "gloo", f"file://{os.getcwd()}/group", rank=rank, world_size=int(os.environ["SLURM_NTASKS"])
        )


def agreed(flag):
    vote = torch.tensor(int(flag))
    if args.ddp:
        dist.all_reduce(vote)
    return bool(vote)


def save(model):
    """Rank 0 writes to slow storage, while the others wait for it."""
    if rank == 0:
        for shard in range(args.shards):
            torch.save(model.state_dict(), f"shard{shard}.pt")
            time.sleep(1)
    if args.ddp:
        dist.barrier()
    if rank == 0:
        os.rename("shard0.pt", "checkpoint.pt")


torch.set_num_threads(1)
if args.shm_files:
    torch.multiprocessing.set_sharing_strategy("file_system")
open_gpu(rank if args.same_gpu else rank + 2 * attempt)
model = torch.nn.Linear(16, 1)
if args.ddp:
    join_group()
    model = torch.nn.parallel.DistributedDataParallel(model)
batches = iter(
    torch.utils.data.DataLoader(Samples(), 4, num_workers=args.workers, worker_init_fn=leave_signals_to_the_rank)
)
if args.saves_on:
    signal.signal(args.saves_on, stop)
for step in itertools.count():
    model(next(batches)[0]).square().mean().backward()
    time.sleep(0.05)
    if step == 2 * args.workers:
        publish(f"{name}.workers", " ".join(str(worker.pid) for worker in multiprocessing.active_children()))
        publish(f"{name}.pid", os.getpid())
    if os.path.exists(f"{name}.pause"):  # It has just asked a worker for a batch, and will never read that one.
        os.rename(f"{name}.pause", f"{name}.paused")
        threading.Event().wait()
    if agreed(stopping):
        save(model)
        break
    if agreed(os.path.exists("last-epoch")):
        publish(f"{name}.finished", step)
        break
del batches  # At exit, multiprocessing would wait for good on workers that ignore SIGTERM.
