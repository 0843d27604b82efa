"""A private node that has this machine's own GPUs, and ways to use and watch the first of them."""

import json
import os
import re
import shlex
import stat
from pathlib import Path

from lab.nvml import add_library, add_nvml, make_uvm_mappable
from lab.waiting import until

STAND_INS = bool(os.environ.get("STAND_INS"))
PYTHON = os.environ.get("GPU_PYTHON", "")
HERE = Path(__file__).parent
RELEASED_MIB = 512  # With no more than this in use, gpuleash calls a GPU released.
LEAK_MIB = 2048


def device_files(dev):
    """The device number of each NVIDIA file, by its name under /dev."""
    found = {str(path.relative_to(dev)): path.stat() for path in (*dev.glob("nvidia*"), *dev.glob("nvidia*/*"))}
    return {name: info.st_rdev for name, info in found.items() if stat.S_ISCHR(info.st_mode)}


def give_gpus(node):
    """Put the host's device files and driver in the place of the lab's, and tell Slurm of them."""
    if STAND_INS:
        make_uvm_mappable(node)
        add_nvml(node)
        add_library(node, HERE.parent / "gpu_check/cuda_double.c", "libcuda.so.1")
        node.ok("mkdir -p -m 777 /run/nvml", "root")
    elif libraries := os.environ.get("LD_LIBRARY_PATH"):  # The hooks have no environment.
        directories = shlex.join(filter(os.path.isdir, libraries.split(":")))
        node.ok(f"mount -t tmpfs lab /var/cache/ldconfig; ldconfig -X {directories}", "root")

    devices = device_files(node.path("/dev") if STAND_INS else Path("/dev"))
    node.ok("rm -rf /dev/nvidia* /dev/kfd", "root")
    for name, number in devices.items():
        path = node.path(f"/dev/{name}")
        path.parent.mkdir(exist_ok=True)
        os.mknod(path, stat.S_IFCHR, number)
        path.chmod(0o666)

    minors = sorted(int(name[6:]) for name in devices if re.fullmatch(r"nvidia\d+", name))
    node.write("/etc/slurm/gres.conf", "".join(f"Name=gpu File=/dev/nvidia{minor}\n" for minor in minors))
    if slurm_conf := node.read("/etc/slurm/slurm.conf"):
        node.write("/etc/slurm/slurm.conf", re.sub(r"Gres=\S+", f"Gres=gpu:{len(minors)}", slurm_conf))
    for program in (HERE / "programs").glob("*.py"):
        node.write(program.name, program.read_text())


class FirstGpu:
    """The GPU that CUDA counts first, which is also the one of a job that has Slurm's index 0."""

    def __init__(self, node):
        self.node = node
        self.all = json.loads(node.ok("python numbers_of_gpus.py"))
        self.uuid, self.minor = self.all[0]["uuid"], self.all[0]["minor"]
        self.gauge = f"python gauge.py {self.uuid}"

    def read(self):
        return json.loads(self.node.ok(self.gauge))

    def is_pinned(self):
        return self.read()["used_mib"] > RELEASED_MIB

    def seconds_to_release(self, *pids):
        """Kill the processes, which have to be the last that pin the GPU."""
        after = json.loads(self.node.ok(f"{self.gauge} {RELEASED_MIB} {' '.join(map(str, pids))}"))
        assert after["used_mib"] <= RELEASED_MIB, after
        return after["seconds"]

    def trainer(self, name, options=""):
        """The command for a PyTorch rank. Its Python has gpuleash only through PYTHONPATH."""
        (packages,) = self.node.product.venv.glob("lib/python*/site-packages")
        env = f"env PYTHONPATH={packages} NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo"
        return f"{env} {shlex.quote(PYTHON)} train.py {name} {LEAK_MIB} {options} >{name}.log 2>&1"

    def ready(self, name):
        """Wait for a program to have its memory, and return what it says of itself."""

        def said():
            assert "Traceback" not in (log := self.node.read(f"{name}.log")), log
            return self.node.read(f"{name}.json")

        return json.loads(until(said, f"{name} to start"))
