import os
import signal
import sys
import time

from helpers import await_file, note, ready, take_gpu

from gpuleash import leash


def rank():
    if "late" in sys.argv:
        ready("waiting")
        await_file("arm")
    if "handles-hup" in sys.argv:
        signal.signal(signal.SIGHUP, lambda *_: None)
    note("tied", leash.tie_to_launcher(3 if "grace" in sys.argv else 0))
    take_gpu()
    signal.signal(signal.SIGURG, lambda *_: note("rank.answers", time.time()))
    ready("rank")
    if "grace" in sys.argv:
        parent = os.getppid()
        note("watching")
        while os.getppid() == parent:
            time.sleep(0.01)
        note("saved")
    time.sleep(900)


if __name__ == "__main__":
    rank()
