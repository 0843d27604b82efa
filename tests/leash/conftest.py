import textwrap

import pytest

from lab.files import program_text

# What every script of `program` starts with.
PRELUDE = """\
import fcntl, os, signal, subprocess, sys, threading, time
from gpuleash import leash
from helpers import *
"""

# A file whose close(2) does not return, even after SIGKILL, until `unstick` exists. That is how a GPU's slow or hung
# teardown looks from outside: the process has no fds any more, and still holds what they held.
STUCK_FILE = program_text(__file__, "stuck_file.py")


@pytest.fixture
def program(node):
    """Writes a Python script to the node, and returns the command that runs it."""

    node.write("helpers.py", program_text(__file__, "helpers.py"))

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
