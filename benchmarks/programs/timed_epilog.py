#!/usr/bin/python3 -IS
import ctypes
import os
import resource

ctypes.CDLL(None).prctl(36, 1)
if os.fork() == 0:
    os.execv("/run/epilog", ["epilog"])
os.closerange(0, 4)
try:
    while os.wait():
        pass
except ChildProcessError:
    open("/run/cpu", "a").write(f"{sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])} ")
