"""The records under /run/gpuleash. docs/architecture.md gives their format."""

from __future__ import annotations

import os
import stat

from gpuleash import settings
from gpuleash.node import proc, trust

ROOT = "/run/gpuleash"
VERSION = "1"
TASK_BITS = 16  # The low bits of a mark. The rest is the step's id: see spank_gpuleash/gpuleash.h.
STEP_NAMES = {0xFFFFFFFB: "batch", 0xFFFFFFFA: "interactive"}


class BadRecord(Exception):
    """A record that cannot be believed. It is no evidence of anything."""


class NewerRecord(BadRecord):
    """One that a later release wrote, and may still need."""


def step_id(mark: int) -> int:
    return mark >> TASK_BITS


def task_of(mark: int) -> int:
    return mark & ((1 << TASK_BITS) - 1)


class Step:
    """What the shim recorded about a step. Times are those of `proc.now`."""

    def __init__(self, id: int, fields: dict[str, str]) -> None:
        self.id = id
        self.node = fields["node"]
        self.job = int(fields["job"])
        self.number = int(fields["step"])
        self.uid = int(fields["uid"])
        self.stepd = int(fields["stepd"])
        self.stepd_start = int(fields["stepd_start"])
        self.socket = fields["socket"]
        self.born = int(fields["born"]) / 1000
        self.ended = int(fields["ended"]) / 1000 or None
        self.keep = fields["keep"] != "0"  # Its leftovers belong to the job.
        self.interactive = fields["interactive"] != "0"
        self.gentle = fields["gentle"] != "0"  # It was sent a signal that it could catch.
        self.swept = fields.get("swept") == "1"  # Its own sweep has finished, and let some processes live.

    @property
    def name(self) -> str:
        return STEP_NAMES.get(self.number, str(self.number))

    @property
    def path(self) -> str:
        return f"{ROOT}/steps/{self.job}.{self.id:x}"


class Job:
    """What the Prolog or Epilog recorded about a job. After a requeue, `ended` is of the run before."""

    def __init__(self, job: int, node: str, ended: float | None = None, keep: bool = False) -> None:
        self.job = job
        self.node = node
        self.ended = ended
        self.keep = keep

    @property
    def path(self) -> str:
        return f"{ROOT}/jobs/{self.job}.{self.node}"


class Records:
    """Everything recorded, read once."""

    def __init__(self) -> None:
        self.steps: dict[int, Step] = {}
        self.jobs: list[Job] = []
        self.damaged: dict[int, int] = {}  # For a step whose record cannot be believed, the job in its name.
        self.rubbish: list[tuple[int, str]] = []  # Damaged files that may go with their job.
        self.stale: list[str] = []  # Files of an earlier boot. In a container, /run can outlive one.
        self.first_hook: float | None = None
        self.node = ""  # What slurmd told the first hook, for commands that it tells nothing.
        self.slurm_conf = ""
        self.problems: list[str] = []

    def job(self, job: int, node: str) -> Job | None:
        """Several slurmds can share one /proc, and a job can end under one while it lives under another."""
        return next((j for j in self.jobs if j.job == job and (j.node == node or not node)), None)


def directory(name: str = "", create: bool = False) -> str:
    """The path of a directory that only root can write. Raises OSError for any other."""
    for path in (ROOT, f"{ROOT}/{name}") if name else (ROOT,):
        if create and not os.path.lexists(path):
            os.makedirs(path, 0o755, exist_ok=True)
            os.chmod(path, 0o755)
        info = os.lstat(path)
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != 0 or info.st_mode & 0o022:
            raise PermissionError(f"{path} is not a directory that only root can write")
    return path


def read_fields(path: str) -> dict[str, str]:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        info = os.fstat(fd)
        if not stat.S_ISREG(info.st_mode) or info.st_uid != 0 or info.st_mode & 0o022:
            raise BadRecord("not a file that only root can write")
        text = os.fsdecode(os.read(fd, 65536))
    finally:
        os.close(fd)
    fields = {key: value for key, _, value in (line.partition("=") for line in text.split("\n"))}
    if fields.get("version", "").isdigit() and fields["version"] != VERSION:
        raise NewerRecord(f"of version {fields['version']}, and this release reads {VERSION}")
    if fields.get("version") != VERSION or not text.endswith("\nend\n"):
        raise BadRecord("cut short or damaged")
    return fields


def write_fields(path: str, **fields: object) -> None:
    directory(os.path.dirname(path)[len(ROOT) + 1 :], create=True)
    lines = [f"version={VERSION}", *(f"{key}={value}" for key, value in fields.items()), "end", ""]
    trust.replace(path, os.fsencode("\n".join(lines)))


def remove(path: str) -> None:
    try:  # noqa: SIM105  (contextlib is too slow to import for a clean hook)
        os.unlink(path)
    except OSError:
        pass


def load() -> Records:
    records, here = Records(), proc.space()
    for kind in ("steps", "jobs"):
        try:
            names = os.listdir(directory(kind))
        except FileNotFoundError:
            continue
        except OSError as error:
            records.problems.append(f"the records are ignored: {error}")
            return records
        for name in names:
            _load_one(records, kind, name, here)
    try:
        fields = read_fields(f"{directory()}/node")
        if fields["space"] == here:
            records.first_hook = int(fields["first_hook"]) / 1000
            records.node, records.slurm_conf = fields["node"], fields["slurm_conf"]
    except FileNotFoundError:
        pass
    except (OSError, BadRecord, KeyError, ValueError):
        records.first_hook = 0.0  # A hook has run, and nothing is known to be older.
    return records


def _load_one(records: Records, kind: str, name: str, here: str) -> None:
    path = f"{ROOT}/{kind}/{name}"
    job, _, rest = name.partition(".")
    if not job.isdigit():
        return
    if name.endswith(".new"):
        records.rubbish.append((int(job), path))
        return
    try:
        fields = read_fields(path)
        if fields["space"].partition("/")[0] != here.partition("/")[0]:
            records.stale.append(path)
        elif fields["space"] != here:
            return
        elif kind == "steps":
            records.steps[int(rest, 16)] = Step(int(rest, 16), fields)
        else:
            records.jobs.append(Job(int(job), rest, int(fields["ended"]) / 1000 or None, fields["keep"] != "0"))
    except FileNotFoundError:
        pass
    except (OSError, BadRecord, KeyError, ValueError) as error:
        records.problems.append(f"{path} is ignored: {error if isinstance(error, BadRecord) else repr(error)}")
        if not isinstance(error, NewerRecord):
            records.rubbish.append((int(job), path))
        if kind == "steps" and rest and not rest.strip("0123456789abcdef"):
            records.damaged[int(rest, 16)] = int(job)


def write_job(job: Job) -> None:
    write_fields(job.path, space=proc.space(), ended=int((job.ended or 0) * 1000), keep=int(job.keep))


def write_swept(step: Step) -> None:
    """The shim has made its last write by now."""
    fields = {key: value for key, value in read_fields(step.path).items() if key not in ("version", "end", "")}
    write_fields(step.path, **fields | {"swept": "1"})


def write_node(first_hook: float, node: str, slurm_conf: str) -> None:
    fields = {"first_hook": int(first_hook * 1000), "node": node, "slurm_conf": slurm_conf}
    write_fields(f"{ROOT}/node", space=proc.space(), **fields)


def settings_stamp() -> str:
    """By this the shim notices a changed settings file without parsing it."""
    try:
        info = os.stat(settings.PATH)
    except OSError:
        return "none"
    return f"{info.st_ino}.{info.st_size}.{info.st_ctime_ns}"


def write_for_shim(stamp: str, mode: str, grace_seconds: float) -> None:
    wanted = {"settings": stamp, "mode": mode, "grace": str(int(grace_seconds * 1000))}
    try:
        if wanted.items() <= read_fields(f"{ROOT}/shim").items():
            return
    except (OSError, BadRecord):
        pass
    write_fields(f"{ROOT}/shim", **wanted)


def note_run(script: str) -> None:
    """For `doctor`. An empty file needs no room in a full /run."""
    try:  # noqa: SIM105  (contextlib is too slow to import for a clean hook)
        os.close(os.open(f"{directory(create=True)}/{script}.ran", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644))
    except OSError:
        pass


def last_run(script: str) -> float | None:
    """When the prolog, epilog or health script last ran, in Unix time."""
    try:
        return os.lstat(f"{ROOT}/{script}.ran").st_mtime
    except OSError:
        return None
