"""Two ranks. After SIGUSR1 rank 0 saves for some time, and commits once rank 1, which waits on a socket, agrees."""

import datetime
import os
import signal
import time

import torch
from stand_in import open_gpu, publish

signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
asked = []
rank = int(os.environ["SLURM_PROCID"])
open_gpu(rank)
store = torch.distributed.TCPStore("127.0.0.1", 29500, 2, rank == 0, datetime.timedelta(seconds=60))
publish(f"rank{rank}.pid", os.getpid())
if rank == 0:
    while not asked:
        time.sleep(0.05)
    for shard in range(8):
        torch.save(torch.randn(16), f"shard{shard}.pt")
        time.sleep(1)
    store.set("written", "yes")
    store.wait(["agreed"], datetime.timedelta(seconds=10))
    os.rename("shard0.pt", "checkpoint.pt")
else:
    store.wait(["written"])
    store.set("agreed", "yes")
