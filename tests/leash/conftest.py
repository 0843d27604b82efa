import textwrap

import pytest

# What every script of `program` starts with.
PRELUDE = """\
import fcntl, os, signal, subprocess, sys, threading, time
from gpuleash import leash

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

"""

# A file whose close(2) does not return, even after SIGKILL, until `unstick` exists. That is how a GPU's slow or hung
# teardown looks from outside: the process has no fds any more, and still holds what they held.
STUCK_FILE = """
import ctypes, struct
INIT, GETATTR, OPEN, FLUSH, INTERRUPT = 26, 3, 14, 25, 36
fuse = os.open("/dev/fuse", os.O_RDWR)
open("/tmp/stuck", "w").close()
options = f"fd={fuse},rootmode=100666,user_id=0,group_id=0,allow_other".encode()
assert ctypes.CDLL(None).mount(b"stuck", b"/tmp/stuck", b"fuse", 0, options) == 0
ready("fuse")
while True:
    _, code, unique = struct.unpack_from("<IIQ", os.read(fuse, 1 << 20))
    body = {
        INIT: struct.pack("<IIIIHHI", 7, 22, 0, 0, 1, 1, 4096),
        GETATTR: struct.pack("<QII6Q10I", 0, 0, 0, 1, *[0] * 8, 0o100666, 1, *[0] * 5),
        OPEN: bytes(16),
    }.get(code, b"")
    if code == FLUSH:
        note("closing")
        await_file("unstick")
    if code != INTERRUPT:
        os.write(fuse, struct.pack("<IiQ", 16 + len(body), 0, unique) + body)
"""


@pytest.fixture
def program(node):
    """Writes a Python script to the node, and returns the command that runs it."""

    def write(body, name="program"):
        node.write(f"{name}.py", PRELUDE + textwrap.dedent(body))
        return f"python {name}.py"

    return write


@pytest.fixture
def slow_to_release(node, program):
    """A command that leaves `slow`, a GPU holder whose exit hangs until `unstick` exists."""
    node.start(program(STUCK_FILE, "fuse"), "root")
    node.pid("fuse")
    holder = """
        if os.fork() == 0:
            take_gpu()
            os.open("/tmp/stuck", os.O_RDONLY)
            ready("slow")
            time.sleep(900)
        await_file("slow.pid")
    """
    yield program(holder, "slow")
    node.write("unstick", "")
