import json
import os
import sys

fds = [os.open(path, os.O_RDONLY) for path in sys.argv[1:]]
for fd in fds[::2]:
    os.set_inheritable(fd, True)


def show():
    paths = [os.readlink(f"/proc/self/fd/{fd}") for fd in fds]
    print(json.dumps([paths, [os.get_inheritable(fd) for fd in fds], os.listdir("/proc/self/fd")]), flush=True)


if os.fork():
    os.wait()
show()
