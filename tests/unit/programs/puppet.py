# ruff: noqa: F401  # The code that it is given uses them.
import ctypes
import mmap
import os
import queue
import resource
import socket
import sys
import threading
import time

resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
if os.fork():
    sys.exit(os.wait()[1] != 9)
libc = ctypes.CDLL(None)


def thread(work):
    threading.Thread(target=work, daemon=True).start()


def files(count):
    return [os.open("/etc/passwd", os.O_RDONLY) for _ in range(count)]


def inode(fd):
    return os.fstat(fd).st_ino


def sleep():
    time.sleep(900)


def obey():
    for line in sys.stdin:
        print(eval(line, globals()), flush=True)


def poll():
    while True:
        time.sleep(0.01)


print(os.getpid(), flush=True)
exec(sys.argv[1])
