import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings

from helpers import await_file, note, ready, take_gpu

from gpuleash import leash

warnings.filterwarnings("ignore", ".*multi-threaded")
way, method, *quirks = sys.argv[1:]


def own_init(worker_id):
    note("own_init", worker_id)


def work(init, reader, writer):
    if "late" in quirks:
        ready("waiting")
        await_file("arm")
    if init:
        init(7)
    take_gpu()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGURG, lambda *_: note("worker.answers", time.time()))
    ready("worker")
    if "holds-gil" in quirks:
        import ctypes

        ctypes.PyDLL(None).sleep(900)
    while True:  # Small writes fail with EINTR, which Python 3.13.0 needs to run a handler in a thread's fork.
        writer.send_bytes(bytes(1000))


def start():
    context = multiprocessing.get_context("fork" if method == "os.fork" else method)
    arguments = (leash.worker_init(own_init) if way == "init" else None, *context.Pipe(duplex=False))
    if method != "os.fork":
        context.Process(target=work, args=arguments).start()
    elif os.fork() == 0:
        work(*arguments)
    if "thread" in quirks:
        await_file("worker.pid")


if "no-pidfds" in quirks:
    vars(os).pop("pidfd_open", None)
if __name__ == "__main__":
    if way == "all":
        leash.tie_workers()
    if "thread" in quirks:
        thread = threading.Thread(target=start)
        thread.start()
        thread.join()
        while os.path.exists(f"/proc/self/task/{thread.native_id}"):
            time.sleep(0.01)
    else:
        start()
    ready("rank")
    time.sleep(900)
