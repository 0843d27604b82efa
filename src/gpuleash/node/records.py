"""The records under /run/gpuleash. RECORDS.md, beside this file, gives their format."""

from __future__ import annotations

import os
import stat
import time

from gpuleash.model import Job, Records, Step
from gpuleash.node import proc, trust

ROOT = "/run/gpuleash"
VERSION = "1"
DRAFT_SECONDS = 10.0


class BadRecord(Exception):
    """A record that cannot be believed. It is no evidence of anything."""


def _time(text: str) -> float | None:
    return int(text) / 1000 or None


def _step(id: int, fields: dict[str, str]) -> Step:
    signals = frozenset(int(word.partition(":")[0]) for word in fields["signals"].split())
    failures = (word.split(":") for word in fields["failures"].split())
    return Step(
        id=id, node=fields["node"], job=int(fields["job"]), number=int(fields["step"]), uid=int(fields["uid"]),
        stepd=(int(fields["stepd"]), int(fields["stepd_start"])), socket=fields["socket"],
        born=int(fields["born"]) / 1000, ended=_time(fields["ended"]), keep=fields["keep"] != "0",
        reap_at=fields.get("reap_at", ""), swept=fields.get("swept") == "1", session=int(fields["session"]),
        gpus=fields["gpus"], partition=fields["partition"], user=fields["user"], array=fields["array"],
        output=fields["output"], signals=signals,
        failures=tuple((int(task), int(status), int(at) / 1000) for task, status, at in failures),
    )  # fmt: skip


def _job(job: int, node: str, fields: dict[str, str]) -> Job:
    return Job(
        job=job, node=node, ended=_time(fields["ended"]), keep=fields["keep"] != "0",
        began=_time(fields["began"]), uid=int(fields["uid"]) if fields["uid"] else None,
        user=fields["user"], gpus=fields["gpus"], partition=fields["partition"],
        sluid=fields.get("sluid", ""),
    )  # fmt: skip


def step_path(step: Step) -> str:
    return f"{ROOT}/steps/{step.job}.{step.id:x}"


def job_path(job: Job) -> str:
    return f"{ROOT}/jobs/{job.job}.{job.node}"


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


def _read_text(path: str) -> str:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        info = os.fstat(fd)
        if not stat.S_ISREG(info.st_mode) or info.st_uid != 0 or info.st_mode & 0o022:
            raise BadRecord("not a file that only root can write")
        return os.fsdecode(os.read(fd, 1 << 17))
    finally:
        os.close(fd)


def read_fields(path: str) -> dict[str, str]:
    text = _read_text(path)
    fields = {key: value for key, _, value in (line.partition("=") for line in text.split("\n"))}
    if fields.get("version") != VERSION or not text.endswith("\nend\n"):
        raise BadRecord("cut short or damaged")
    return fields


def _as_text(fields: dict[str, object]) -> str:
    lines = [f"version={VERSION}", *(f"{key}={value}".replace("\n", " ") for key, value in fields.items()), "end", ""]
    return "\n".join(lines)


def write_fields(path: str, **fields: object) -> None:
    directory(os.path.dirname(path)[len(ROOT) + 1 :], create=True)
    trust.replace(path, os.fsencode(_as_text(fields)))


def remove(path: str) -> None:
    try:  # noqa: SIM105  (contextlib is too slow to import for a clean hook)
        os.unlink(path)
    except OSError:
        pass


def names(kind: str) -> list[str]:
    try:
        return [name for name in os.listdir(directory(kind)) if not name.startswith(".")]
    except OSError:
        return []


def remove_drafts() -> None:
    """A hook that is killed as it writes a record leaves the draft."""
    import glob

    for path in glob.glob(f"{ROOT}/.*.new") + glob.glob(f"{ROOT}/*/.*.new"):
        try:
            if time.time() > os.lstat(path).st_mtime + DRAFT_SECONDS:
                remove(path)
        except OSError:
            continue


def load(only_job: int | None = None) -> Records:
    loading, here = _Loading(), proc.space()
    node: dict[str, object] = {}
    try:
        fields = read_fields(f"{directory()}/node")
        if fields["space"] == here:
            node = {"node": fields["node"], "slurm_conf": fields["slurm_conf"]}
            node["first_hook"] = int(fields["first_hook"]) / 1000
    except FileNotFoundError:
        pass
    except (OSError, BadRecord, KeyError, ValueError):
        node = {"first_hook": 0.0}  # A hook has run, and nothing is known to be older.
    try:
        room = os.statvfs(ROOT)
        if (room.f_blocks and not room.f_bfree) or (room.f_files and not room.f_ffree) or room.f_flag & os.ST_RDONLY:
            loading.problems.append(f"cannot write under {ROOT}, so new steps go untracked: it is full or read-only")
    except OSError:
        pass
    for kind in ("steps", "jobs"):
        try:
            for name in sorted(os.listdir(directory(kind))):
                if only_job is None or name.startswith(f"{only_job}."):
                    loading.add(kind, name, here, node.get("node"))
        except FileNotFoundError:
            continue
        except OSError as error:
            return Records(problems=(f"the records are ignored: {error}",))
    return Records(
        steps=loading.steps, jobs=loading.jobs, damaged=loading.damaged, rubbish=tuple(loading.rubbish),
        stale=tuple(loading.stale), problems=tuple(loading.problems),
    ).but(**node)  # fmt: skip


class _Loading:
    def __init__(self) -> None:
        self.steps: dict[int, Step] = {}
        self.jobs: dict[int, tuple[Job, ...]] = {}
        self.damaged: dict[int, int] = {}
        self.rubbish: list[tuple[int, str]] = []
        self.stale: list[str] = []
        self.problems: list[str] = []

    def add(self, kind: str, name: str, here: str, node: object) -> None:
        path = f"{ROOT}/{kind}/{name}"
        digits, _, rest = name.partition(".")
        if not digits.isdigit():
            return
        job = int(digits)
        if name.endswith(".new"):
            return self.rubbish.append((job, path))
        try:
            fields = read_fields(path)
            if fields["space"].partition("/")[0] != here.partition("/")[0]:
                self.stale.append(path)
            elif fields["space"] != here:  # Under namespace/linux, a slurmstepd has a PID namespace of its own.
                self.rubbish += [(job, path)] if fields.get("node") == node else []
            elif kind == "steps":
                self.steps[int(rest, 16)] = _step(int(rest, 16), fields)
            else:
                self.jobs[job] = (*self.jobs.get(job, ()), _job(job, rest, fields))
        except FileNotFoundError:
            pass
        except (OSError, BadRecord, KeyError, ValueError) as error:
            self.problems.append(f"{path} is ignored: {error if isinstance(error, BadRecord) else repr(error)}")
            self.rubbish.append((job, path))
            if kind == "steps" and rest and not rest.strip("0123456789abcdef"):
                self.damaged[int(rest, 16)] = job


def write_job(job: Job, for_the_shim: dict[str, object] | None = None) -> None:
    write_fields(
        job_path(job), space=proc.space(), began=int((job.began or 0) * 1000), ended=int((job.ended or 0) * 1000),
        keep=int(job.keep), uid="" if job.uid is None else job.uid, user=job.user, gpus=job.gpus,
        partition=job.partition, sluid=job.sluid, **for_the_shim or {},
    )  # fmt: skip


def write_swept(step: Step) -> None:
    """The shim has made its last write by now."""
    fields = {key: value for key, value in read_fields(step_path(step)).items() if key not in ("version", "end", "")}
    write_fields(step_path(step), **fields | {"swept": "1"})


def write_node(first_hook: float, node: str, slurm_conf: str) -> None:
    write_fields(
        f"{ROOT}/node", space=proc.space(), first_hook=int(first_hook * 1000), node=node, slurm_conf=slurm_conf
    )


def touch(path: str) -> None:
    """An empty file needs no room in a full /run."""
    try:
        directory(os.path.dirname(path)[len(ROOT) + 1 :], create=True)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o644))
    except OSError:
        pass


def busy_path(job: int | None) -> str:
    """While it exists, the shim has the job's steps wait for their GPUs."""
    return f"{ROOT}/busy/{job}"


def note_run(script: str) -> None:
    """For `doctor`."""
    touch(f"{ROOT}/{script}.ran")


def last_run(script: str) -> float | None:
    """Returns when the prolog, epilog or health script last ran, in Unix time."""
    try:
        return os.lstat(f"{ROOT}/{script}.ran").st_mtime
    except OSError:
        return None
