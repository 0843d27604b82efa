"""A stand-in for the NVIDIA driver's library."""

import functools
from pathlib import Path

from lab import cache
from lab.product import call, compiled

LOADER_CACHE = Path("/etc/ld.so.cache")
LDCONFIG = '[ ! -d /var/cache/ldconfig ] || mount -t tmpfs lab /var/cache/ldconfig; /sbin/ldconfig -X -C "$@"'


@functools.cache
def _loader_cache(*libraries):
    """An ld.so.cache that has these directories' libraries, and then the host's."""
    directory = cache.directory_for("loader", LOADER_CACHE, *map(str, libraries)) / "etc"

    def build():
        directory.mkdir()
        directory.chmod(0o755)
        call("unshare", "--mount", "sh", "-c", LDCONFIG, "sh", directory / LOADER_CACHE.name, *libraries)

    cache.build_once(directory, build)
    return directory / LOADER_CACHE.name


def add_library(node, source, name):
    """Make a library of a C file, which the node's loader finds with no environment, as the hooks have none."""
    node.libraries[name] = compiled(Path(source), name, "-shared", "-fPIC", f"-Wl,-soname,{name}").parent
    link = node.path(f"{LOADER_CACHE}.new")
    link.symlink_to(_loader_cache(*node.libraries.values()))
    link.rename(node.path(LOADER_CACHE))


def make_uvm_mappable(node):
    node.ok("rm /dev/nvidia-uvm; mknod -m 666 /dev/nvidia-uvm c 1 5", "root")


def add_nvml(node, **knobs):
    add_library(node, Path(__file__).with_name("nvml_double.c"), "libnvidia-ml.so.1")
    steer(node, **knobs)


def steer(node, **knobs):
    """Each knob is a number. Those with N are per GPU, by minor, as in `held0=100`.

    hang, hang_when_free, crash, error (from init); errorN (from its handle), memory_errorN; heldN (MiB in use while
    it is pinned, 4096 by default), stuckN (MiB in use regardless), slowN (readings that still show a freed GPU in
    use), blamesN (a pid), migN, numaN, sizeless (it lists pids with no sizes), opens_uvm.
    """
    for name, value in knobs.items():
        node.write(f"/run/nvml/{name}", str(value))
