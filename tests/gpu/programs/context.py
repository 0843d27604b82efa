"""`context.py NAME MIB` takes memory of CUDA's first GPU, writes NAME.json and then does nothing."""

import json
import os
import signal
import sys

from gpuleash.cli.gpu_check.cuda import Driver


def take(mib):
    """PyTorch shares this context, which is the GPU's primary one."""
    driver = Driver()
    driver.choose(0)
    driver.fill(mib << 20)


def publish(name, **facts):
    with open(f"{name}.part", "w") as file:
        json.dump({"pid": os.getpid(), **facts}, file)
    os.rename(file.name, f"{name}.json")


if __name__ == "__main__":
    take(int(sys.argv[2]))
    publish(sys.argv[1])
    signal.pause()
