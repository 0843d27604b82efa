"""A Debian node that QEMU boots, with systemd, cgroup v2 and the package. `make test-vm` prepares its files."""

import shlex
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

from lab.cluster import Cluster
from lab.product import call
from lab.waiting import until

ROOT = Path("/var/cache/gpuleash/debian-vm")
BOOT_SECONDS = 600
CONSTRAINED = "CgroupPlugin=cgroup/v2\nConstrainDevices=yes\nConstrainRAMSpace=yes\n"
# How a site tracks its jobs: the lines for slurm.conf, and cgroup.conf.
SETUPS = {
    "no cgroups": ("ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\n", "CgroupPlugin=disabled\n"),
    "task/cgroup": ("ProctrackType=proctrack/linuxproc\nTaskPlugin=task/cgroup\n", CONSTRAINED),
    "proctrack/cgroup": ("ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup\nPrologFlags=Contain\n", CONSTRAINED),
}
ADOPTING = "account required pam_slurm_adopt.so"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Machine(Cluster):
    """It has the verbs of the lab's clusters, over ssh. The guest can reach nothing outside itself."""

    def __init__(self, directory):
        self.name, self.nodes, self.setup = "node1", [self], None
        self._directory, port, disk = directory, free_port(), directory / "disk"
        call("mke2fs", "-q", "-t", "ext4", "-d", ROOT, disk, "4G")
        self._qemu = subprocess.Popen([
            "qemu-system-x86_64", "-accel", "tcg", "-m", "2048", "-display", "none",
            "-serial", f"file:{directory}/console", "-device", "virtio-rng-pci",
            "-kernel", max(ROOT.glob("boot/vmlinuz-*")), "-initrd", max(ROOT.glob("boot/initrd.img-*")),
            "-append", "root=/dev/vda rw console=ttyS0 mitigations=off",
            "-drive", f"file={disk},format=raw,if=virtio,cache=unsafe",
            "-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22",
        ])  # fmt: skip
        options = {
            **{"IdentityFile": ROOT / "root/key", "Port": port, "User": "root", "LogLevel": "ERROR"},
            **{"StrictHostKeyChecking": "no", "UserKnownHostsFile": "/dev/null", "BatchMode": "yes"},
            **{"ConnectTimeout": 30, "ServerAliveInterval": 20},
            **{"ControlMaster": "auto", "ControlPath": directory / "ssh", "ControlPersist": "yes"},
        }
        self._ssh = ["ssh", "-F", "/dev/null", *(f"-o{key}={value}" for key, value in options.items()), "127.0.0.1"]

    def wait_booted(self, earlier_boot=""):
        def is_up():
            assert self._qemu.poll() is None, (self._directory / "console").read_text()
            return self.boot_id() not in ("", earlier_boot)

        until(is_up, "the machine to boot", BOOT_SECONDS)
        self.run("systemctl is-system-running --wait", "root")

    def boot_id(self):
        return self.read("/proc/sys/kernel/random/boot_id")

    def reboot(self):
        earlier_boot = self.boot_id()
        self.run("systemctl reboot", "root")
        self.wait_booted(earlier_boot)

    def set_up(self, setup):
        """Switch Slurm to one of SETUPS. The last has pam_slurm_adopt too."""
        if setup == self.setup:
            return
        self.ok("systemctl stop slurmd slurmctld; sed -i /pam_slurm_adopt/d /etc/pam.d/sshd", "root")
        self.write("/etc/slurm/tracking.conf", SETUPS[setup][0])
        self.write("/etc/slurm/cgroup.conf", SETUPS[setup][1])
        if setup == "proctrack/cgroup":
            self.ok(f"echo {ADOPTING} >>/etc/pam.d/sshd", "root")
        self.ok("systemctl start slurmctld slurmd", "root")
        until(lambda: self.run("srun -Q --immediate=20 true").code == 0, "Slurm to run a job")
        self.wait_gone()
        self.setup = setup

    def run(self, script, user="ana", **env):
        variables = [f"{key}={value}" for key, value in (env | {"HOME": "/home/lab", "USER": user}).items()]
        become = ["setpriv", "--reuid", user, "--regid", user, "--init-groups", "env", "-C", "/home/lab", *variables]
        command = shlex.join([*become, "bash", "-c", script])
        done = subprocess.run(
            [*self._ssh, command], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=BOOT_SECONDS
        )
        return SimpleNamespace(code=done.returncode, out=done.stdout.strip(), err=done.stderr.strip())

    def write(self, inside, text, mode=0o644):
        self.ok(f'printf %s "$TEXT" | install -D -m {mode:o} /dev/stdin {inside}', "root", TEXT=text)

    def read(self, inside):
        return self.run(f"cat {inside} && echo .", "root").out.removesuffix(".")

    def exists(self, inside):
        return self.run(f"test -e {inside}", "root").code == 0

    def pinned(self, gpu=0):
        """It waits a second, as the stand-in for NVML takes this lock too, for a moment."""
        return self.run(f"flock -x -w 1 /dev/nvidia{gpu} true", "root").code != 0

    def close(self):
        subprocess.run([*self._ssh[:-1], "-O", "exit", self._ssh[-1]], capture_output=True)
        self._qemu.kill()
        self._qemu.wait()
