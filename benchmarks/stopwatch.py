"""Runs inside a node: `python stopwatch.py ROUNDS COMMAND...` runs the commands in turn.

It prints, for each, the median seconds and the peak memory in MiB of any one of its processes.
"""

import contextlib
import ctypes
import json
import os
import shlex
import statistics
import sys
import time

QUIET = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]


def run(command: list[str]) -> tuple[float, float]:
    began = time.perf_counter()
    _, _, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ, file_actions=QUIET), 0)
    seconds, peak = time.perf_counter() - began, usage.ru_maxrss
    with contextlib.suppress(ChildProcessError):  # A hook does not wait for the child that did its work.
        while True:
            peak = max(peak, os.wait4(-1, 0)[2].ru_maxrss)
    return seconds, peak / 1024


ctypes.CDLL(None).prctl(36, 1)  # Be a subreaper.
commands = [shlex.split(command) for command in sys.argv[2:]]
rounds = [[run(command) for command in commands] for _ in range(int(sys.argv[1]))]
print(json.dumps([[statistics.median(s for s, _ in runs), max(mib for _, mib in runs)] for runs in zip(*rounds)]))
