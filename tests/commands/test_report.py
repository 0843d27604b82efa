import bz2
import gzip
import json
import lzma
from datetime import datetime, timedelta, timezone

import pytest

from gpuleash import cli
from lab import nvml
from lab.waiting import until

LOG = "/var/log/gpuleash.jsonl"


def leak(**fields):
    event = {
        "version": 1, "time": "2026-03-01T12:00:00.000Z", "event": "leak", "node": "node1", "outcome": "ended",
        "job": 41, "uid": 6001, "user": "ana", "name": "python", "processes": 2, "gpus": [0],
        "held_mib": {"0": 100}, "reclaimed_mib": {"0": 100},
    }  # fmt: skip
    return json.dumps(event | fields).encode() + b"\n"


def report(node, arguments="", **env):
    return json.loads(node.ok(f"gpuleash report --json {arguments}", "root", **env))


@pytest.fixture
def over(tmp_path, capsys):
    """Reports on one log with these bytes."""

    def run(data, *arguments, as_json=True):
        (tmp_path / "log").write_bytes(data)
        assert cli.main(["report", str(tmp_path / "log"), *arguments, *["--json"] * as_json]) == 0
        shown = capsys.readouterr().out
        return json.loads(shown) if as_json else shown

    return run


def test_real_leaks_on_two_nodes_add_up_by_user_job_and_gpu(boot):
    cluster = boot(nodes=2, prepare=nvml.add_nvml)
    cluster.ok("srun -N2 bash -c 'hold $SLURMD_NODENAME --workers 3 --gpu 1'")
    cluster.ok("srun -w node1 hold other --gpu 2", "ben")
    cluster.wait_gone()
    until(lambda: sum(len(node.log("leak")) for node in cluster.nodes) == 3, "the leaks to be logged")
    for node in cluster.nodes:
        node.ok(f"install -D {LOG} logs/{node.name}/gpuleash.jsonl", "root")
    document = report(cluster, "logs")

    def rows(table, *keys):
        return [tuple(row[key] for key in keys) for row in document[table]]

    assert rows("by_user", "user", "leaks", "ended", "reclaimed_mib") == [("ana", 2, 8, 8192), ("ben", 1, 1, 4096)]
    assert rows("by_job", "job", "nodes") == [(1, ["node1", "node2"]), (2, ["node1"])]
    assert sorted(rows("by_gpu", "node", "gpu", "ended")) == [("node1", 1, 4), ("node1", 2, 1), ("node2", 1, 4)]
    assert document["damaged_lines"] == 0
    assert "Ended 9 processes. 12.0 GiB of GPU memory came back" in cluster.ok("gpuleash report logs", "root")


def test_after_an_audit_it_says_what_enforce_would_have_ended_once(boot):
    cluster = boot("Mode=audit")
    cluster.ok("srun hold left --workers 4")
    cluster.wait_gone()
    cluster.run_empty_job()
    cluster.ok("gpuleash health", "root")
    total = report(cluster, "--since 1h")["total"]
    assert (total["would_end"], total["ended"], total["would_reclaim_mib"]) == (5, 0, None)
    assert "Mode=enforce would have ended 5 processes." in cluster.ok("gpuleash report", "root")


def test_it_reads_the_rotations_of_the_configured_log_and_nothing_else(node):
    node.configure("LogFile=/var/log/leash.log")
    packers = {"": bytes, ".1": bytes, ".2.gz": gzip.compress, "-20260301.xz": lzma.compress}
    packers |= {".2026-02-01.bz2": bz2.compress, ".lock": bytes, "ger": bytes}
    for job, (suffix, pack) in enumerate(packers.items(), 1):
        node.write(f"/var/log/leash.log{suffix}", pack(leak(job=job)))
    assert sorted(row["job"] for row in report(node)["by_job"]) == [1, 2, 3, 4, 5]


def test_a_file_named_twice_counts_once_and_a_pipe_can_be_read(node):
    node.write("a.jsonl", leak())
    assert report(node, "a.jsonl . ./a.jsonl")["total"]["leaks"] == 1
    assert report(node, "- <(cat a.jsonl) < <(gzip <a.jsonl)")["total"]["leaks"] == 2


def test_a_log_larger_than_its_memory_is_streamed(node):
    packed = gzip.compress(leak(message="x" * 20000) * 500)
    node.write("big.gz", packed * 30 + gzip.compress(b"y" * (1 << 20)) * 300 + gzip.compress(b"\n" + leak()))
    document = json.loads(node.ok("ulimit -d 150000; gpuleash report --json big.gz"))
    assert (document["total"]["leaks"], document["damaged_lines"]) == (15001, 1)


def test_no_log_is_no_leak_but_an_unreadable_or_misnamed_one_is_an_error(node):
    assert "No leaks" in node.ok("gpuleash report", "root")
    node.write(LOG, leak(), 0o640)
    done = node.run("gpuleash report")
    assert (done.code, done.out) == (1, "") and "Run it as root" in done.err
    done = node.run("gpuleash report nowhere.jsonl")
    assert done.code == 2 and "nowhere.jsonl" in done.err


@pytest.mark.parametrize(
    "line",
    [
        *(leak()[:50] + b"\n", b"\xff\xfe\n", b"[]\n", b"null\n", b"{}\n", b"[" * 100000 + b"\n"),
        *(leak(processes="2"), leak(processes=-1), leak(time="soon"), leak(time=5), leak(outcome=[])),
        *(leak(reclaimed_mib={"0": float("nan")}), leak(reclaimed_mib=[]), leak(gpus=[[0]]), leak(user=7)),
    ],
    ids=lambda line: str(len(line)),
)
def test_a_damaged_line_is_counted_and_adds_nothing(over, line):
    document = over(leak() + line + b"\n" + leak())
    assert (document["damaged_lines"], document["total"]["ended"], document["total"]["reclaimed_mib"]) == (1, 4, 200)


def test_what_precedes_the_cut_in_a_compressed_log_counts(over):
    data = gzip.compress(leak()) + gzip.compress(leak() * 50)[:30]
    assert (over(data)["total"]["leaks"], over(data)["damaged_lines"]) == (1, 1)
    assert "Skipped 1 damaged line, in " in over(data, as_json=False)


def test_padding_and_newer_lines_are_not_damage(over):
    document = over(bytes(9 << 20) + leak() + leak(version=2) + leak(event="novel") + leak().rstrip() + b"\r\n")
    assert (document["total"]["leaks"], document["newer_lines"], document["damaged_lines"]) == (2, 1, 0)


def test_memory_that_was_not_measured_is_not_zero(over):
    document = over(leak(reclaimed_mib={}) + leak(gpus=[1, 2], reclaimed_mib={"1": 7}, user=None, uid=9, job=None))
    assert [(row["gpu"], row["reclaimed_mib"]) for row in document["by_gpu"]] == [(1, 7), (0, None), (2, None)]
    assert [(row["uid"], row["reclaimed_mib"]) for row in document["by_user"]] == [(9, 7), (6001, None)]


def test_each_outcome_and_each_drain_is_counted_apart(over):
    log = b"".join(leak(outcome=kind, reclaimed_mib={}) for kind in ("ended", "finished", "left", "would-end"))
    log += leak(event="survivor") + leak(event="drain")
    counts = dict.fromkeys(("ended", "finished", "left", "would_end"), 2) | {"survivors": 1, "drains": 1, "resumes": 0}
    assert over(log)["total"] == {"leaks": 4, "reclaimed_mib": None, "would_reclaim_mib": 100, **counts}
    assert "1 process outlived SIGKILL: 1 drain, 0 lifted" in over(log, as_json=False)


@pytest.mark.parametrize(
    ("arguments", "jobs"),
    [
        ("--since 2h", [1]),
        ("--since 7d --until 90min", [2]),
        ("--since 2w --until yesterday", [2, 3]),
        ("--since 2020-03-01T12:00Z --until 2020-03-02", [4]),
        ("--until 2020-03-01T13:00+01:00", []),
        ("--user ben", [4]),
        ("--user 6002", [4]),
        ("--job 3", [3]),
    ],
)
def test_a_period_a_user_or_a_job_can_be_chosen(over, arguments, jobs):
    times = [datetime.now(timezone.utc) - timedelta(hours=hours) for hours in (1, 72, 240)]
    log = b"".join(leak(job=job, time=time.isoformat()) for job, time in enumerate(times, 1))
    log += leak(job=4, time="2020-03-01T12:00:00.000Z", user="ben", uid=6002)
    assert sorted(row["job"] for row in over(log, *arguments.split())["by_job"]) == jobs


def test_a_time_with_no_zone_is_local(node):
    assert report(node, "--since 2026-03-01", TZ="JST-9")["since"] == "2026-02-28T15:00:00Z"


@pytest.mark.parametrize("arguments", ["--since soon", "--since 7", "--since 99999999999d", "--since 1d --until 2d"])
def test_a_bad_period_is_refused(node, arguments):
    done = node.run(f"gpuleash report {arguments}")
    assert done.code == 2 and "--since" in done.err and "Traceback" not in done.err


def test_long_tables_are_cut_with_a_word_and_users_text_stays_text(over):
    log = b"".join(leak(job=job, name="[/b]\x1b[2J\ud800") for job in range(1, 31))
    shown = over(log, as_json=False)
    assert "the first 20 of 30" in shown and shown.count(r"[/b]\x1b[2J\ud800") == 20
    assert over(log, "--top", "0", as_json=False).count("[/b]") == 30
