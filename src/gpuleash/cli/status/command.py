"""Show who holds each GPU, for which job, and what gpuleash makes of it.

Like processes share a row, which shows the oldest of them, their count and the sum of their resident memory.
The verdict is what gpuleash would do now: end, spare, report (no job started it) or cannot-see. Under a GPU's rows
are the commands that its orphans ran, and the `gpuleash reap` line that would end each.
It changes nothing. Without root it shows your own processes, and says what it could not see.
"""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Iterator

from gpuleash import settings
from gpuleash.cli.outcome import BAD_INPUT, FAILED, OK, Refusal
from gpuleash.cli.status import census
from gpuleash.cli.status.census import Document
from gpuleash.model import CANNOT_SEE, END, REPORT, is_ordinary
from gpuleash.node import accounts, settings_file
from gpuleash.node.child import Child, NoAnswer
from gpuleash.report import tables
from gpuleash.report.accounting.release import TOLERANCE_MIB
from gpuleash.report.tables import Styled
from gpuleash.report.words import owner_name
from gpuleash.text import processes

EXAMPLES = """\
  sudo gpuleash status
  sudo gpuleash status --json
  sudo gpuleash status --check    for NHC
"""
EXIT_CODES = """\
  0  shown, with or without a leak. With --check: no leftover pins a GPU after its grace
  1  the node could not be read in time. With --check: also if a leftover pins a GPU after its grace
  2  bad arguments or a bad settings file
"""
SECONDS = 45.0
HEADINGS = ("PID", "COUNT", "NAME", "USER", "JOB", "STEP", "AGE", "RAM", "VERDICT", "REASON")
STYLES = {END: "bold red", REPORT: "yellow", CANNOT_SEE: "yellow"}
MOST_UNSEEN_LINES = 12


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--check", action="store_true", help="print one line, and exit 1 if a leftover pins a GPU after its grace"
    )


def main(args: argparse.Namespace) -> int:
    try:
        with contextlib.closing(Child(_take)) as child:
            child.ask()
            document = child.answer(SECONDS)
    except TimeoutError:
        raise Refusal(f"status gave up after {SECONDS:g} s. A read under /proc, /run or /etc hangs") from None
    except NoAnswer as error:
        raise Refusal(f"status failed: {error}") from None
    if isinstance(document, str):
        raise Refusal(document, BAD_INPUT)
    if args.json:
        print(json.dumps(document, indent=2))
    elif args.check:
        print(_summary(document))
    else:
        _show(document)
    return FAILED if args.check and document["overdue"] else OK


def _summary(document: Document) -> str:
    if not document["leftovers"]:
        return "No leftover holds a GPU." if document["complete"] else "No leftover was seen to hold a GPU."
    on = [gpu["label"] for gpu in _in_order(document) if any(group["verdict"] == END for group in gpu["holders"])]
    said = f"Leftovers that hold a GPU: {document['leftovers']}" + (f", on {', '.join(on)}." if on else ".")
    return said if document["overdue"] else f"{said} None pins one after its grace."


def _take(question: None) -> Document | str:
    try:
        return census.take()
    except settings.SettingsError as error:
        return str(error)


def _show(document: Document) -> None:
    for gpu in _in_order(document):
        nobody = "no holder" if document["complete"] else "no holder seen"
        facts = filter(
            None, [gpu["name"], _device(gpu), _memory(gpu), _allocation(gpu), None if gpu["holders"] else nobody]
        )
        tables.say(Styled(gpu["label"], "bold"), *(f"{',' if n else ':'} {fact}" for n, fact in enumerate(facts)))
        _holders(gpu["holders"], document)
        for remark in _remarks(gpu, document):
            tables.say(f"  {remark}")
    if others := document["other_holders"]:
        devices = sorted({f"/dev/{device}" for group in others for device in group["devices"]})
        tables.say(Styled(", ".join(devices), "bold"), ": held with no sign of which GPU")
        _holders(others, document)
    elif not document["gpus"]:
        tables.say("This node has no /dev/nvidia0 or the like, and no process was seen to hold a GPU.")
    if notes := list(_notes(document)):
        print()
    for note in notes:
        tables.say(note)


def _in_order(document: Document) -> list[Document]:
    """Returns the GPUs as nvidia-smi lists them."""
    return sorted(document["gpus"], key=lambda gpu: (gpu["index"] is None, gpu["index"] or 0))


def _device(gpu: Document) -> str | None:
    return None if gpu["index"] is None else f"/dev/nvidia{gpu['gpu']}"


def _allocation(gpu: Document) -> str | None:
    jobs = [f"job {job['job']} ({job['user'] or job['uid']})" for job in gpu["allocated"]]
    return f"allocated to {' and '.join(jobs)}" if jobs else None


def _memory(gpu: Document) -> str | None:
    if gpu["used_mib"] is not None:
        return f"{gpu['used_mib']} of {gpu['total_mib']} MiB in use{' (MIG)' * gpu['mig']}"
    return gpu["problem"] or ("its memory is the system's" if gpu["unified"] else None)


def _holders(groups: list[Document], document: Document) -> None:
    headings = [each for each in HEADINGS if document["slurm"] or each not in ("JOB", "STEP")]
    if rows := [[row[heading] for heading in headings] for row in map(_row, groups)]:
        tables.table(headings, rows, right=("PID", "COUNT", "AGE", "RAM"), indent=2)
    for group in groups:
        if group["reap"] and group["command"]:
            tables.say(f"  Pid {group['pid']} runs: {group['command']}")
        if group["reap"]:
            them = "it" if group["count"] == 1 else f"those {group['count']}"
            names_another = "--pid" in group["reap"] and str(group["pid"]) not in group["reap"].split()
            tables.say(f"  To end {them}{', and the rest of the run' * names_another}: {group['reap']}")


def _row(group: Document) -> dict[str, object]:
    cells = [
        *(group["pid"], group["count"], group["name"], group["user"] or group["uid"], group["job"], group["step"]),
        *(tables.duration(group["age_seconds"]), tables.size(group["rss_mib"])),
        *(Styled(group["verdict"], STYLES.get(group["verdict"], "")), _why(group)),
    ]
    return dict(zip(HEADINGS, cells))


def _why(group: Document) -> str:
    jobs = f" (job {', '.join(map(str, group['jobs']))})" if group["jobs"] else ""
    return f"{group['why']}{jobs}" + ("" if group["pins"] else ". It pins no memory")


def _remarks(gpu: Document, document: Document) -> Iterator[str]:
    """Jobs on a GPU that is not theirs, and where NVML's list, which nvidia-smi shows, differs from the rows."""
    for job in dict.fromkeys(group["job"] for group in gpu["holders"] if group["trespassing"]):
        yield f"Job {job} is on this GPU, and was not given it. gpuleash never ends a process for that."
    for blamed in gpu["blamed"]:
        pid = blamed["pid"]
        lists = f"NVML lists pid {pid}" + (f" for {blamed['mib']} MiB" if blamed["mib"] is not None else "")
        if blamed["alive"] is None:
            yield f"{lists}. It may be dead, or hidden from this user or this container."
        elif not blamed["alive"]:
            yield f"{lists}, but it is dead." + " The real holders are above." * bool(gpu["holders"])
        elif unseen := next((group for group in document["unseen"] if pid in group["pids"]), None):
            yield f"{lists}. That is a process {_whose(unseen)}, and cannot be read."
        elif not any(pid in group["pids"] for group in gpu["holders"]):
            yield f"{lists}, but the process that has that pid now was not seen to hold this GPU."
    # A daemon such as nvidia-persistenced holds every GPU, and explains no memory.
    users = any(group["job"] or is_ordinary(group["uid"], accounts.uid_min()) for group in gpu["holders"])
    if not users and (gpu["unexplained_mib"] or 0) > TOLERANCE_MIB:
        yield f"{gpu['unexplained_mib']} MiB are in use, and no user was seen to hold them."


def _whose(group: Document) -> str:
    owner = f", {owner_name(group['job'], group['step'])}" if group["job"] else ""
    return f"of user {group['user'] or group['uid']}{owner}"


def _notes(document: Document) -> Iterator[str]:
    groups = [*(group for gpu in document["gpus"] for group in gpu["holders"]), *document["other_holders"]]
    survivors = {group["pid"]: group for group in groups if group["sigkill_seconds_ago"] is not None}
    for pid, group in survivors.items():
        age = tables.duration(group["sigkill_seconds_ago"])
        yield f"Pid {pid} {_whose(group)} got SIGKILL {age} ago, and is still there."
    if drain := document["drain"]:
        yield f"The node is out of service: {drain['reason']}"
    if survivors:
        yield "No signal can end it: it is stuck in the kernel, most often in the GPU's driver or on a dead mount."
        yield f"See `dmesg` and /proc/{min(survivors)}/stack. Mend that, or reboot."
    if drain and drain["by_gpuleash"]:
        yield f"`gpuleash health` lifts the drain{' once it has gone' if survivors else ', as the holder has gone'}."
    leftovers = [group for group in groups if group["verdict"] == END and group["pid"] not in survivors]
    if leftovers:
        advice = "`gpuleash reap` ends them."
        if all(group["mode"] != "enforce" for group in leftovers):
            mode = f"Mode={leftovers[0]['mode']} in {settings_file.path_to_name_for_mode(document['node'])}"
            advice = f"With {mode}, nothing ends them but `gpuleash reap --force`."
        yield f"Leftovers that hold a GPU: {document['leftovers']}. {advice}"
    elif document["mode"] != "enforce":
        path = settings_file.path_to_name_for_mode(document["node"])
        yield f"Mode={document['mode']} in {path}, so nothing is ended."
    if document["nvml_problem"]:
        yield f"GPU memory is unknown: {document['nvml_problem']}."
    unseen = sorted(document["unseen"], key=lambda group: not group["job"])
    for group in unseen[:MOST_UNSEEN_LINES]:
        yield f"Cannot see {processes(group['count'])} {_whose(group)} (pid {group['pid']}): {group['cause']}."
    if more := sum(group["count"] for group in unseen[MOST_UNSEEN_LINES:]):
        yield f"Cannot see {more} more, which --json lists."
    yield from (f"Note: {notice}." for notice in document["notices"])
