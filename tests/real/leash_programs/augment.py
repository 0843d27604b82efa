"""augment.py RECIPE: two Lightning ranks. Each writes what its workers drew to drawsN, and their pids to workersN."""

import multiprocessing
import os
import random
import sys
import time

import lightning
import numpy
import torch

from gpuleash import leash

recipe = sys.argv[1]
if recipe == "tie_workers":
    leash.tie_workers()


class Augmented(torch.utils.data.Dataset):
    """The raw bytes are more than a pipe holds, so a worker whose rank is gone blocks for good."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), numpy.random.rand(), random.random()]), os.urandom(1 << 16)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch, index):
        if index == 0:
            self.publish("workers", [worker.pid for worker in multiprocessing.active_children()])
            self.publish("draws", batch[0].flatten().tolist())
        time.sleep(0.2)
        return self.layer(batch[0].float()).square().mean()

    def publish(self, name, values):
        with open(f"part{self.global_rank}", "w") as file:
            print(*values, file=file)
        os.rename(file.name, f"{name}{self.global_rank}")


torch.set_num_threads(1)
lightning.seed_everything(7, workers=True)
init = leash.worker_init() if recipe == "worker_init" else None
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=100, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(Augmented(), 4, num_workers=2, worker_init_fn=init))
