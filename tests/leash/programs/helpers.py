"""What the programs of these tests share."""

import fcntl
import os
import subprocess
import time


def note(name, text=""):
    with open(f"{name}.{os.getpid()}", "w") as file:
        file.write(str(text))
    os.rename(file.name, name)


def ready(name):
    note(f"{name}.pid", os.getpid())


def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.02)


def take_gpu():
    fcntl.flock(os.open("/dev/nvidia0", os.O_RDWR), fcntl.LOCK_SH)


def gpu_is_free():
    return subprocess.call(["flock", "-xn", "/dev/nvidia0", "true"]) == 0
