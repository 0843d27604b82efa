#!/usr/bin/python3 -IS
import os
import pathlib
import sys

wish = pathlib.Path("/run/wanted-pid")
if wish.exists():
    wanted = int(wish.read_text())
    wish.unlink()
    while os.getpid() != wanted:
        pathlib.Path("/proc/sys/kernel/ns_last_pid").write_text(str(wanted - 1))
        if os.fork():
            os._exit(0)
os.execv("/usr/sbin/slurmstepd", ["/usr/sbin/slurmstepd", *sys.argv[1:]])
