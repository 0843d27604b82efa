"""A stand-in for the NVIDIA driver's library."""

import functools
from pathlib import Path

from lab import cache
from lab.product import call, compiled

# The minor of each index, for NVML, CUDA and so for Slurm's jobs. They count by PCI bus, and minors need not.
MINORS = (0, 5, 7, 4, 2, 1, 3, 6)
# Kinds of real node, each with its knobs for `steer`.
HABITS = {
    "a GB200": {f"{knob}{minor}": value for minor in MINORS for knob, value in (("numa", 1), ("stuck", 30000))},
    "MIG": {f"{knob}{minor}": value for minor in MINORS for knob, value in (("mig", 1), ("stuck", 87))},
    "a pod whose NVML gives host pids": {"host_pids": 1},
    "a pod whose NVML gives no sizes": {"sizeless": 1},
    "mixed models": {f"other_model{MINORS[-1]}": 1},
    "managed memory": {f"stuck{minor}": 400 for minor in MINORS},
    "an NVML that takes 2 s to start": {"init_ms": 2000},
}
NVML = "libnvidia-ml.so.1"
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
    flags = "-shared", "-fPIC", f"-Wl,-soname,{name}", f"-DMINORS={','.join(map(str, MINORS))}"
    node.libraries[name] = compiled(Path(source), name, *flags).parent
    _load_from_libraries(node)


def _load_from_libraries(node):
    link = node.path(f"{LOADER_CACHE}.new")
    link.symlink_to(_loader_cache(*node.libraries.values()))
    link.rename(node.path(LOADER_CACHE))


def make_uvm_mappable(node):
    node.ok("rm /dev/nvidia-uvm; mknod -m 666 /dev/nvidia-uvm c 1 5", "root")


def add_nvml(node, **knobs):
    add_library(node, Path(__file__).with_name("nvml_double.c"), NVML)
    steer(node, **knobs)


def remove_nvml(node):
    """Leave the node with what the host has, which is a real NVML or none."""
    node.libraries.pop(NVML, None)
    _load_from_libraries(node)


def steer(node, **knobs):
    """Each knob is a number. Those with N are per GPU, by minor, as in `held0=100`.

    With none set, it lists each pid that took memory by cuda_rank.py, for as long as it or a fork keeps the file.
    A bare `flock -s` on a GPU that has no such pid shows as memory with nobody listed.

    hang, hang_when_free, crash, error (from init); errorN (from its handle), memory_errorN; heldN (MiB that each pid
    takes, 4096 by default), stuckN (MiB in use regardless), slowN (readings that still show a freed GPU in use),
    blamesN (a pid to list in place of the true ones), migN, numaN, sizeless (it lists pids with no sizes), opens_uvm,
    init_ms, host_pids (it lists pids that mean nothing on the node), other_modelN, list_errorN, forgets_the_dead.
    """
    for name, value in knobs.items():
        node.write(f"/run/nvml/{name}", str(value))
