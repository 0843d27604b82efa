"""This checkout, built and installed outside it, where the lab's users can read it."""

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def shared_directory(prefix):
    """Nodes have a /tmp and a /run of their own, and share the host's /var/tmp."""
    path = Path(tempfile.mkdtemp(prefix=prefix, dir="/var/tmp"))
    path.chmod(0o755)
    return path


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, umask=0o022, **options)
    if done.returncode:
        raise RuntimeError(f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


class Product:
    """The wheel, in a venv that borrows its dependencies from the running interpreter."""

    def __init__(self):
        self.directory = shared_directory("gpuleash-product-")
        self.venv = self.directory / "venv"
        self.python, self.command = self.venv / "bin/python", self.venv / "bin/gpuleash"
        call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", self.directory, cwd=CHECKOUT)
        (self.wheel,) = self.directory.glob("*.whl")
        call(sys.executable, "-m", "venv", "--without-pip", self.venv)
        call(sys.executable, "-m", "pip", "--python", self.python, "install", "--no-deps", "--no-index", self.wheel)
        (site,) = self.venv.glob("lib/python*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
        (site / "borrowed.pth").chmod(0o644)

    @functools.cached_property
    def prefix(self):
        """One `gpuleash install`, shared by all the clusters that do not change it. No warning may pass here."""
        call(self.command, "install", "--prefix", self.directory / "prefix", env=os.environ | {"CFLAGS": "-Werror"})
        return self.directory / "prefix"

    def close(self):
        shutil.rmtree(self.directory)
