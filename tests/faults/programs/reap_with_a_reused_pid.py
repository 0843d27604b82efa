import os
import sys
import time

from gpuleash import cli
from gpuleash.kill import signal

send = signal.send


def heir_takes(pid):
    "It cannot while the pid is in use: by the dying leftover, or by a thread that a Slurm daemon has just started."
    open("/proc/sys/kernel/ns_last_pid", "w").write(str(pid - 1))
    child = os.fork()
    if os.getpid() == pid:
        os.setuid(6001)
        os.execvp("hold", ["hold", "heir", "--attached", "--gpu", "none"])
    if child == 0:
        os._exit(0)
    if child != pid:
        os.waitpid(child, 0)
    return child == pid


def late_send(pid, *rest):
    os.kill(pid, 9)
    while os.path.exists(f"/proc/{pid}") or not heir_takes(pid):
        time.sleep(0.01)
    while not os.path.exists("heir.pid"):
        time.sleep(0.01)
    return send(pid, *rest)


signal.send = late_send
sys.exit(cli.main(["reap"]))
