"""The job that `doctor --prove` submits: starting it, seeing its leaks, and taking it away."""

from __future__ import annotations

import contextlib
import fcntl
import inspect
import os
import pwd
import re
import secrets
import shlex
import sys
import time
from collections.abc import Callable

from gpuleash.cli.doctor import decoy, queue
from gpuleash.cli.doctor.node_setup import NodeSetup
from gpuleash.node import programs

COMMAND_SECONDS = 30.0
CANCEL_SECONDS = 30.0
MINUTES = 6
MIB = 256
LEAST_MARK = 1 << 62  # No limit that a site sets comes near it, and no limit at all reads -1.
SITE_CHOICES = ("SBATCH_ACCOUNT", "SBATCH_GRES", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION")
DOCTOR, SCRIPT, STEPS_LEAK, SCRIPTS_LEAK = range(4)  # The bytes of decoy.BOARD.


def until(condition: Callable[[], object], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.05
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.2, 1)
    return True


class Trial:
    """Whatever asks Slurm raises ProgramError if it cannot."""

    def __init__(self, setup: NodeSetup, account: pwd.struct_passwd | None, device: str) -> None:
        """Without an `account`, the job is the caller's."""
        self._setup, self._device = setup, device
        self._ids = (account.pw_uid, account.pw_gid) if account else None
        self._first_byte = secrets.randbits(48) << 2
        self._name = f"gpuleash-proof-{secrets.token_hex(4)}"
        self._board = os.open(decoy.BOARD, os.O_RDWR)
        fcntl.lockf(self._board, fcntl.LOCK_EX | fcntl.LOCK_NB, 2, self._first_byte + DOCTOR)
        self.id = 0

    def submit(self, exclusive: bool) -> None:
        """It asks for as little as it can, so that it starts on a busy node."""
        setup = self._setup
        shown = dict(re.findall(r"(\w+)=(\S+)", setup.ask("scontrol", "--all", "show", "node", setup.node))[::-1])
        options = [f"--job-name={self._name}", f"--nodelist={setup.node}", "--nodes=1", "--ntasks=1", "--no-requeue"]
        options += [f"--time={MINUTES}", f"--deadline=now+{MINUTES + 2}minutes", "--chdir=/", "--output=/dev/null"]
        if exclusive:
            options.append("--exclusive")
        if int(shown.get("RealMemory", 0)) >= MIB:
            options.append(f"--mem={MIB}M")
        if "Partitions" in shown and "SBATCH_PARTITION" not in os.environ:
            options.append(f"--partition={shown['Partitions']}")
        script = f"#!/bin/sh\nexec {shlex.join(self._decoy(SCRIPTS_LEAK, SCRIPT))}\n"
        self.id = int(self._run("sbatch", "--parsable", *options, text=script).split()[-1].partition(";")[0])

    @property
    def job(self) -> queue.Job:
        if not (found := queue.jobs(self._setup, f"--name={self._name}")):
            raise programs.ProgramError(f"the controller no longer knows job {self.id}")
        return found[0]

    def leak_from_step(self) -> bool:
        """Run a step to its end, and return whether its task had a mark."""
        options = (f"--jobid={self.id}", "--ntasks=1", "--overlap", "--mpi=none", "--input=none", "--quiet")
        said = self._run("srun", *options, *self._decoy(STEPS_LEAK))
        if not (limits := re.findall(r"^-?\d+$", said, re.MULTILINE)):
            raise programs.ProgramError("srun passed on no output of its task")
        return int(limits[-1]) >= LEAST_MARK

    def lives(self, leak: int) -> bool:
        try:
            fcntl.lockf(self._board, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, self._first_byte + leak)
        except (BlockingIOError, PermissionError):
            return True
        self.let_go(leak)
        return False

    def let_go(self, byte: int) -> None:
        fcntl.lockf(self._board, fcntl.LOCK_UN, 1, self._first_byte + byte)

    def close(self) -> None:
        """By name, because an interrupt may have come before sbatch gave the id."""
        with open(self._board, "rb"):
            self.let_go(DOCTOR)
            self.let_go(SCRIPT)
            until(lambda: not self.lives(STEPS_LEAK) and not self.lives(SCRIPTS_LEAK), CANCEL_SECONDS)
        with contextlib.suppress(programs.ProgramError):  # The job then ends by itself, or at its deadline.
            self._setup.ask("scancel", "--quiet", f"--name={self._name}")
            until(lambda: self.job.over, CANCEL_SECONDS)

    def _decoy(self, *own_bytes: int) -> list[str]:
        """As text, because the job's user may be unable to read where this command is installed."""
        python = self._setup.manifest.python if self._setup.manifest else sys.executable
        offsets = (str(self._first_byte + byte) for byte in (DOCTOR, *own_bytes))
        return [python, "-IS", "-c", inspect.getsource(decoy), self._device, *offsets]

    def _run(self, *command: str, text: str = "") -> str:
        """Nothing else of the caller's environment, where GPULEASH or a job's own variables would change the proof."""
        kept = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", *SITE_CHOICES)
        env = {key: value for key, value in self._setup.environment.items() if key in kept}
        return programs.run(command, COMMAND_SECONDS, env, text, self._ids)
