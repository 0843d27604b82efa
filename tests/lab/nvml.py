"""A stand-in for the NVIDIA driver's library."""

from pathlib import Path


def add_library(node, source, name):
    """Compile a C file into a library that the node's loader finds with no environment, as the hooks have none."""
    node.write(f"/run/lab-lib/{name}.c", Path(source).read_text())
    node.ok(
        f"""set -e; cd /run/lab-lib
        cc -Wall -Wextra -Werror -shared -fPIC -Wl,-soname,{name} -o {name} {name}.c
        [ ! -d /var/cache/ldconfig ] || mount -t tmpfs lab /var/cache/ldconfig
        ldconfig -X /run/lab-lib""",
        "root",
    )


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
