"""ray_driver.py NAME [--local | --detached]: an actor takes GPU 0, and has to answer once NAME.go exists."""

import os
import sys

import ray
from stand_in import open_gpu, publish, wait_for


@ray.remote
class Trainer:
    def load(self):
        open_gpu()
        return os.getpid()

    def train(self):
        return "trained"


name = sys.argv[1]
if "--local" in sys.argv:
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)
else:
    ray.init(address="auto")
trainer = Trainer.options(lifetime="detached" if "--detached" in sys.argv else None).remote()
publish(f"{name}.driver", os.getpid())
publish(f"{name}.pid", ray.get(trainer.load.remote()))
wait_for(f"{name}.go")
publish(f"{name}.result", ray.get(trainer.train.remote()))
