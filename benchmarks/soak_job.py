#!/usr/bin/python3 -IS
"""Runs inside a node: one job of the soak, by its line in the file `plan`. What it sees goes to the file `seen`."""

import fcntl
import os
import resource
import signal
import socket
import struct
import sys
import time

sys.path.append(os.path.expanduser("~/../bin"))
import cuda_rank

JOB = os.environ["SLURM_JOB_ID"]
TASK = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
NAME = f"{JOB}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
MINOR = os.environ["MINORS"].split()[int(os.environ.get("SLURM_JOB_GPUS", 0))]
GPU = f"/dev/nvidia{MINOR}"
IS_MARKED = resource.getrlimit(10)[0] > 0
GOES_WITH_NO_GPU = IS_MARKED and os.environ["SCOPE"] == "all"
LIFE_SECONDS = 600
SERVER = f"\0server-{os.getuid()}"


def say(what: str, detail: object = 1) -> None:
    with open("seen", "a") as file:
        file.write(f"{what} {JOB} {detail} {time.time()}\n")


def hold() -> None:
    cuda_rank.begin(MINOR)


def detach() -> bool:
    """Returns True in a daemon."""
    if os.fork():
        return False
    os.setsid()
    for fd in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), fd)
    return True


def await_file(name: str) -> bool:
    deadline = time.monotonic() + 30
    while not os.path.exists(name) and time.monotonic() < deadline:
        time.sleep(0.02)
    return os.path.exists(name)


def touch(name: str) -> None:
    open(name, "w").close()


def workers() -> None:
    hold()
    _, results = os.pipe()
    for _ in range(4):
        if os.fork() == 0:
            while True:
                os.write(results, bytes(1 << 16))
    say("leaked", 4)


def crash() -> None:
    workers()
    os.kill(os.getpid(), signal.SIGKILL)


def stubborn() -> None:
    hold()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if detach():
        time.sleep(LIFE_SECONDS)
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    say("leaked")


def save() -> None:
    """Any signal loses the checkpoint."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for _ in range(3):
        with open(f"checkpoint.{NAME}", "a") as file:
            file.write("shard\n")
        time.sleep(0.5)
    os.unlink(file.name)
    say("saved")
    os._exit(0)


def saver() -> None:
    hold()
    say("saving")
    if os.fork() == 0:
        save()


def trainer() -> None:
    """It saves on SIGTERM, under a parent that dies of that at once."""
    if os.fork() == 0:
        os.execv(__file__, [__file__, "train"])
    os.wait()


def train() -> None:
    hold()
    signal.signal(signal.SIGTERM, lambda *_: (say("saving"), save()))
    os.system(f"until scancel {TASK}; do sleep 1; done >/dev/null 2>&1 &")
    time.sleep(LIFE_SECONDS)


def idle_fork() -> None:
    """It is no dead end, as a multiprocessing.Manager is not."""
    hold()
    if os.fork() == 0:
        time.sleep(LIFE_SECONDS)
        os._exit(0)
    say("leaked")


def slow_exit() -> None:
    """The script kills its rank, and ends as soon as that has begun to exit."""
    if (rank := os.fork()) == 0:
        hold()
        os.open("/run/stall/slow", os.O_RDONLY)
        touch(f"slow.{NAME}")
        time.sleep(LIFE_SECONDS)
    await_file(f"slow.{NAME}")
    os.kill(rank, signal.SIGKILL)
    time.sleep(0.5)
    say("slow")


def server() -> None:
    """It stays on the GPU, for the user's `watch` jobs. A user has one at a time."""
    door = socket.socket(socket.AF_UNIX)
    try:
        door.bind(SERVER)
    except OSError:
        return
    if detach():
        hold()
        door.listen()
        touch(f"serving.{NAME}")
        clients = []
        while True:
            clients.append(door.accept()[0])
    await_file(f"serving.{NAME}")
    say("leaked")
    time.sleep(3)  # For a client to come.


def watch() -> None:
    """Keep a connection to the user's GPU server, if one turns up."""
    door, deadline = socket.socket(socket.AF_UNIX), time.monotonic() + 4
    while door.connect_ex(SERVER):
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)
    pid = struct.unpack("3i", door.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    began, name = time.monotonic(), f"{os.getuid()}:{pid}"
    say("connected", name)
    door.settimeout(12)
    try:
        door.recv(1)
    except socket.timeout:
        return say("hung-up")
    except OSError:
        pass
    say("hung-up")
    say("lost" if time.monotonic() > began + 1 else "too-late", name)


def monitor() -> None:
    """As `nvidia-smi -l 1`, it has every GPU open and pins none."""
    cuda_rank.open_all()
    if detach():
        for _ in range(LIFE_SECONDS):
            print(time.time(), flush=True)
            time.sleep(1)
        os._exit(0)
    say("leaked")


def late_server() -> None:
    if detach():
        signal.signal(signal.SIGTERM, lambda *_: (touch(f"hit.{NAME}"), os._exit(1)))
        await_file(f"open.{NAME}")
        hold()
        touch(f"opened.{NAME}")
        await_file(f"close.{NAME}")
        touch(f"closed.{NAME}")
        os._exit(0)


def use_late_server() -> None:
    if not srun("late_server"):
        return
    touch(f"open.{NAME}")
    await_file(f"opened.{NAME}")
    srun("nothing")
    time.sleep(4)  # Past its grace, if it were taken for the first step's.
    touch(f"close.{NAME}")
    say("served" if await_file(f"closed.{NAME}") and not os.path.exists(f"hit.{NAME}") else "harmed")


def share() -> None:
    """Use the user's one daemon, which this job starts if there is none."""
    address = f"\0daemon-{os.getuid()}"
    door = socket.socket(socket.AF_UNIX)
    if door.connect_ex(address):
        try:
            door.bind(address)
            door.listen(64)
        except OSError:
            return
        if detach():
            door.settimeout(None if GOES_WITH_NO_GPU else 20)
            clients = []
            while True:
                clients = [*clients[-20:], door.accept()[0]]
        say("leaked", int(GOES_WITH_NO_GPU))
        door = socket.socket(socket.AF_UNIX)
        door.connect(address)
    began = time.monotonic()
    door.settimeout(6)
    try:
        door.recv(1)
    except socket.timeout:
        return say("shared")
    except OSError:
        pass
    say("harmed" if time.monotonic() > began + 1 else "too-late")  # It may have come as the daemon was being ended.


def nothing() -> None:
    pass


def srun(what: str) -> bool:
    began = time.time()
    code = os.waitstatus_to_exitcode(os.system(f"exec srun -Q {__file__} {what}"))
    if code != {"crash": 137}.get(what, 0):
        say("srun-failed", int(began))
    return code == 0


def pinners() -> list[int]:
    """The pids that took the memory which is in use on the job's GPU. cuda_rank.py says how they show."""
    with open(GPU, "r+b", 0) as gpu:

        def between(first: int, end: int) -> list[int]:
            asked = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, first, end - first, 0)
            kind, _, start, _, _ = struct.unpack("hhqqi4x", fcntl.fcntl(gpu, fcntl.F_OFD_GETLK, asked))
            if first == end or kind == fcntl.F_UNLCK:
                return []
            return [*between(first, start), start // 2, *between(start + 1, end)]

        return between(1, 1 << 24)


def job() -> None:
    with open("plan") as plan:
        what, in_step, ending = plan.readlines()[int(os.environ["SLURM_ARRAY_TASK_ID"])].split()
    say("ran")
    if "SLURM_JOB_GPUS" in os.environ and (pids := pinners()):
        say("pinned", f"{os.getuid()}:{','.join(map(str, pids))}")
    if in_step == "step":
        srun(what)
    elif ending == "exit":
        globals()[what]()
    else:
        os.system(f"{__file__} {what}")  # Slurm itself would end what is still the script's child.
    if ending == "cancel" or (ending == "requeue" and NAME.endswith(".0")):
        os.system(f"until {'scancel' if ending == 'cancel' else 'scontrol requeue'} {TASK}; do sleep 1; done")
        time.sleep(LIFE_SECONDS)


try:
    globals()[sys.argv[1]]()
finally:
    os._exit(0)
