"""This checkout, built and installed outside it, where the lab's users can read it."""

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from lab import cache

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCES = ("src", "spank_gpuleash", "prolog", "epilog", "pyproject.toml", "README.md", "LICENSE")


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


@functools.cache
def compiled(source, name, *flags):
    """The program or library that one C file makes, alone in its directory."""
    directory = cache.directory_for("compiled", source, name, *flags) / "out"

    def build():
        directory.mkdir()
        directory.chmod(0o755)
        call("cc", "-Wall", "-Wextra", "-Werror", *flags, "-o", directory / name, source)

    cache.build_once(directory, build)
    return directory / name


class Product:
    """The wheel, in a venv that borrows its dependencies from the running interpreter."""

    def __init__(self, directory=None):
        """With no `directory` it is built afresh, and is the caller's to change and to close."""
        self.directory = directory or shared_directory("gpuleash-product-")
        self.venv = self.directory / "venv"
        self.python, self.command = self.venv / "bin/python", self.venv / "bin/gpuleash"
        cache.build_once(self.venv, self._build)
        (self.wheel,) = self.directory.glob("*.whl")

    @classmethod
    def shared(cls):
        """The one that every process and every run has, for as long as the sources stay the same."""
        sources = [CHECKOUT / name for name in SOURCES]
        return cls(
            cache.directory_for("product", *sources, Path(__file__), sys.executable, call("/usr/sbin/slurmd", "-V"))
        )

    def _build(self):
        call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", self.directory, cwd=CHECKOUT)
        (wheel,) = self.directory.glob("*.whl")
        call(sys.executable, "-m", "venv", "--without-pip", self.venv)
        call(sys.executable, "-m", "pip", "--python", self.python, "install", "--no-deps", "--no-index", wheel)
        (site,) = self.venv.glob("lib/python*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
        (site / "borrowed.pth").chmod(0o644)

    @functools.cached_property
    def prefix(self):
        """One `gpuleash install`, shared by all the clusters that do not change it. No warning may pass here."""
        prefix, strict = self.directory / "prefix", os.environ | {"CFLAGS": "-Werror"}
        cache.build_once(prefix, lambda: call(self.command, "install", "--prefix", prefix, env=strict))
        return prefix

    def close(self):
        shutil.rmtree(self.directory)
