"""server.py [--crashes]: a front end that holds no GPU, and spawns an engine that does, as vLLM and SGLang do."""

import multiprocessing
import os
import signal
import sys
import time

from stand_in import open_gpu, publish, wait_for


def engine():
    open_gpu()
    publish("engine.pid", os.getpid())
    time.sleep(900)


def serve(crashes):
    publish("server.pid", os.getpid())
    multiprocessing.get_context("spawn").Process(target=engine).start()
    wait_for("engine.pid")
    if crashes:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    serve("--crashes" in sys.argv)
