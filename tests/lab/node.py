"""A private machine: PID, mount, network, UTS and IPC namespaces, with stand-in GPUs and three users.

It has eight GPUs and an NVML, and the GPUs' indexes are not their minors: index N is /dev/nvidia{MINORS[N]}.

It has its own /run, /tmp, /dev, /etc/slurm and /var/log. Nothing in it can see or signal a process of the host,
and all of it ends with its init, which ends when the process that made it does.
"""

import contextlib
import fcntl
import json
import os
import select
import shutil
import signal
import stat
import struct
import subprocess
from pathlib import Path

from lab.files import program_text
from lab.nvml import MINORS, add_nvml
from lab.product import compiled, shared_directory
from lab.waiting import PATIENCE, until

USERS = {"root": 0, "gpud": 117, "ana": 6001, "ben": 6002, "cleo": 6003}  # gpud is a system account.
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
GPUS = len(MINORS)
PROGRAMS = Path(__file__).with_name("programs")
# For a bash script in a job: it sets $minor to that of the job's first GPU.
OWN_GPU = f"minors=({' '.join(map(str, MINORS))}); minor=${{minors[${{CUDA_VISIBLE_DEVICES%%,*}}]}}"
# For Python code that a test runs in a node.
IMPORT_CUDA_RANK = "import os, sys; sys.path.append(os.path.expanduser('~/../bin')); import cuda_rank"

# Each stand-in is another name for a memory device. nvidia0 is /dev/zero, so that it can be mapped.
NULL, ZERO, FULL, RANDOM, URANDOM = (os.makedev(1, minor) for minor in (3, 5, 7, 8, 9))
DEVICES = {
    **{"null": NULL, "zero": ZERO, "full": FULL, "random": RANDOM, "urandom": URANDOM},
    **{"tty": os.makedev(5, 0), "fuse": os.makedev(10, 229)},
    **{f"nvidia{minor}": (ZERO, FULL, RANDOM, URANDOM)[minor % 4] for minor in range(GPUS)},
    **{"nvidiactl": NULL, "nvidia-uvm": NULL, "kfd": NULL},
}
LINKS = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
SETUP = program_text(__file__, "set_up_node.sh")
# Reading /proc/net/tcp walks the host's whole table of connections, unless the network namespace has its own.
# Its parent decides that, from Linux 6.1, so a namespace in between takes the setting in the host's place.
OWN_TCP_TABLE = [
    *("unshare", "--net", "sh", "-c"),
    *('{ echo 256 >/proc/sys/net/ipv4/tcp_child_ehash_entries; } 2>/dev/null; exec "$@"', "sh"),
]


class Node:
    """Scripts run in `home`, which has the same path on the host. Pids are the node's own."""

    cheap_tcp = False  # For the tests. A benchmark has to pay what a real node does.
    real_driver = False  # Then no node gets the stand-in for NVML, which would hide the real one.

    def __init__(self, product=None, name="node1", beside=None, reaps=True, nvml=True):
        """A node `beside` another shares its network and its home. Without `reaps`, PID 1 leaves zombies."""
        if os.geteuid() != 0:
            raise PermissionError("the lab makes namespaces and device nodes, so it needs root")
        self.product, self.name, self._beside = product, name, beside
        self.directory = beside.directory if beside else self._furnish()
        self.home = self.directory / "home"
        self._started, self.libraries = [], {}
        self.cleanups, self.afterwards = contextlib.ExitStack(), contextlib.ExitStack()  # Before and after it ends.
        own_network = [*OWN_TCP_TABLE * self.cheap_tcp, "unshare", "--net"]
        network = ["nsenter", "-t", str(beside.init), "-n", "unshare"] if beside else own_network
        namespaces = [*network, "--pid", "--fork", "--kill-child", "--mount", "--mount-proc", "--uts", "--ipc"]
        accounts = " ".join(f"{user}:{uid}" for user, uid in USERS.items() if uid)
        self._unshare = subprocess.Popen(
            [*namespaces, *["tini", "--"] * reaps, "bash", "-ec", SETUP],
            env={"PATH": SYSTEM_PATH, "NAME": name, "HOME": str(self.home), "ACCOUNTS": accounts},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
            start_new_session=True, umask=0o022,
        )  # fmt: skip
        said = ""
        while (line := self._unshare.stdout.readline()) != "ready\n":
            said += line
            if not line:
                raise RuntimeError(f"cannot make a private node: {said}")
        self.init = int(Path(f"/proc/{self._unshare.pid}/task/{self._unshare.pid}/children").read_text())
        self._fill_dev()
        if nvml and not self.real_driver:
            add_nvml(self)

    def _fill_dev(self):
        dev = self.path("/dev")
        for name, number in DEVICES.items():
            os.mknod(dev / name, stat.S_IFCHR, number)
            (dev / name).chmod(0o666)
        for name, target in LINKS.items():
            (dev / name).symlink_to(target)
        (dev / "shm").mkdir()
        (dev / "shm").chmod(0o1777)

    def _furnish(self):
        directory = shared_directory("gpuleash-lab-")
        shutil.copytree(PROGRAMS, directory / "bin")
        for path in (directory / "bin", *(directory / "bin").iterdir()):
            path.chmod(0o755)
        (directory / "home").mkdir()
        (directory / "home").chmod(0o777)
        # Without this file, Ray asks the clouds' metadata addresses where it is.
        (directory / "home/ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        (directory / "home/ray_bootstrap_config.yaml").chmod(0o644)
        return directory

    def start(self, script, user="ana", terminal=None, **env):
        """Start a bash script, in a session of its own. `terminal` is an fd to use in place of files."""
        venv = f"{self.product.venv}/bin:" if self.product else ""
        base = {"PATH": f"{self.directory}/bin:{venv}{SYSTEM_PATH}", "HOME": str(self.home), "USER": user}
        enter = compiled(Path(__file__).with_name("enter.c"), "enter")
        # Files, not pipes: a leftover would hold a pipe open.
        out, err = (os.memfd_create(name) for name in ("out", "err"))
        for fd in (out, err):
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
        process = subprocess.Popen(
            [enter, *map(str, (self.init, USERS[user], int(terminal is not None))), "bash", "-c", f"cd; {script}"],
            env=base | {"LANG": "C.UTF-8", "TERM": "xterm"} | {key: str(value) for key, value in env.items()},
            stdin=terminal or subprocess.DEVNULL, stdout=terminal or out, stderr=terminal or err, umask=0o022,
        )  # fmt: skip
        self._started = [*(earlier for earlier in self._started if earlier.returncode is None), process]
        return Running(process, script, out, err)

    def run(self, script, user="ana", **env):
        """Run a script to its end. The result has `code`, `out` and `err`."""
        return self.start(script, user, **env).wait()

    def ok(self, script, user="ana", **env):
        """Run a script that has to succeed, and return its output."""
        done = self.run(script, user, **env)
        assert done.code == 0, f"`{script}` exited {done.code}:\n{done.out}\n{done.err}"
        return done.out

    def path(self, inside):
        """The host's way to a file of the node. It cannot follow an absolute symlink."""
        return Path(f"/proc/{self.init}/root{inside}")

    def write(self, inside, text, mode=0o644):
        path = self.path(self.home / inside)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        path.chmod(mode)

    def read(self, inside):
        """A file's text, or "" if it is missing. Relative paths start at `home`."""
        try:
            return self.path(self.home / inside).read_text(errors="replace")
        except (FileNotFoundError, ProcessLookupError):
            return ""

    def exists(self, inside):
        return self.path(self.home / inside).exists()

    def wait_file(self, inside):
        until(lambda: self.exists(inside), f"{inside} to exist")

    def pid(self, name):
        """Wait for `hold NAME` to be ready, and return its pid."""
        return int(until(lambda: self.read(f"{name}.pid"), f"{name} to start"))

    def signals(self, name):
        """The catchable signals that `hold NAME` has had, such as ["TERM"]."""
        return self.read(f"{name}.signals").split()

    def status(self, pid, field):
        lines = (line.partition(":") for line in self.read(f"/proc/{pid}/status").splitlines())
        return next((value.strip() for key, _, value in lines if key == field), None)

    def alive(self, pid):
        state = self.status(pid, "State")
        return state is not None and (state[0] not in "ZX" or self.status(pid, "Threads") not in ("1", "0", None))

    def wait_dead(self, pid):
        until(lambda: not self.alive(pid), f"pid {pid} to end")

    def kill(self, pid, name="KILL"):
        self.ok(f"kill -{name} {pid}", "root")

    def untouched(self, name):
        """Whether `hold NAME` lives, and has had no signal. It has to answer, so one under way cannot hide."""
        pid, before = self.pid(name), self.read(f"{name}.answers")
        self.run(f"kill -URG {pid}", "root")
        until(lambda: self.read(f"{name}.answers") != before or not self.alive(pid), f"{name} to answer")
        return self.alive(pid) and not self.signals(name)

    def pinned(self, gpu=0):
        """`gpu` is a minor. Holders take a shared flock, which lasts until the file's last fd or mapping goes."""
        turn = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0)  # NVML's stand-in tries the flock too.
        with self.path(f"/dev/nvidia{gpu}").open("r+b", 0) as device:
            fcntl.fcntl(device, fcntl.F_OFD_SETLKW, turn)
            try:
                fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            fcntl.flock(device, fcntl.LOCK_UN)
        return False

    def wait_free(self, gpu=0):
        until(lambda: not self.pinned(gpu), f"GPU {gpu} to be free")

    def configure(self, settings):
        self.write("/etc/slurm/gpuleash.conf", settings)

    def log(self, event=None):
        entries = map(json.loads, self.read("/var/log/gpuleash.jsonl").split("\n")[:-1])
        return [entry for entry in entries if event in (None, entry["event"])]

    def notices(self):
        return "\n".join(event["message"] for event in self.log("notice"))

    def close(self):
        self.cleanups.close()
        with contextlib.suppress(ProcessLookupError):
            if self._unshare.poll() is None:
                os.kill(self.init, signal.SIGKILL)
        for process in self._started:
            process.wait(PATIENCE)
        self._unshare.communicate(timeout=PATIENCE)
        self.afterwards.close()
        if not self._beside:
            shutil.rmtree(self.directory)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


class Running:
    """A script that a node runs."""

    def __init__(self, process, script, out, err):
        self.process, self._script, self._files = process, script, (out, err)

    def __del__(self):
        for fd in self._files:
            os.close(fd)

    def _text(self, index):
        fd = self._files[index]
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace").strip()

    out = property(lambda self: self._text(0))
    err = property(lambda self: self._text(1))
    code = property(lambda self: self.process.poll())

    def wait(self, seconds=PATIENCE):
        pidfd = os.pidfd_open(self.process.pid) if self.process.returncode is None else None
        if pidfd is not None:  # Popen.wait polls, which would blur the benchmarks.
            ended = select.select([pidfd], [], [], seconds)[0]
            os.close(pidfd)
            if not ended:
                raise TimeoutError(f"`{self._script}` still runs after {seconds} s:\n{self.out}\n{self.err}")
        self.process.wait()
        return self
