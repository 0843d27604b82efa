import bz2
import gzip
import itertools
import json
import lzma
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from gpuleash import cli
from gpuleash.cli.report import show, spool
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


def timed(clock, hours, **fields):
    """A leak that has an id, and has pinned its GPUs for `hours` when the clock shows this."""
    new = {"leak": "a", "array": None, "program": "/usr/bin/python3", "pinned_seconds": hours * 3600}
    return leak(**new | {"time": f"2026-03-01T{clock}:00.000Z"} | fields)


def followed(clock, hours, **fields):
    event = json.loads(timed(clock, hours, event="followed", gone=False)) | fields
    absent = ("outcome", "processes", "held_mib", "reclaimed_mib", "array")
    return json.dumps({key: value for key, value in event.items() if key not in absent}).encode() + b"\n"


def spanned(name, start, end, **fields):
    """A leak that pinned its GPUs between these hours of the day, and was logged at 23:00."""
    midnight = datetime(2026, 3, 1, tzinfo=timezone.utc).timestamp()
    span = {"pinned_from": midnight + start * 3600, "pinned_until": midnight + end * 3600}
    return timed("23:00", end - start, leak=name, **span | fields)


def verdict(pid, **fields):
    event = {"event": "verdict", "mode": "enforce", "action": "end", "reason": "job-over", "why": "its job is over"}
    return leak(**event | {"pid": pid, "start": 5, "step": "0", "command": f"python train{pid}.py"} | fields)


def signal(name, pids, clock="12:01", **fields):
    event = {"version": 1, "time": f"2026-03-01T{clock}:00.000Z", "event": "signal", "node": "node1", "job": 41}
    return json.dumps(event | {"signal": name, "pids": pids} | fields).encode() + b"\n"


def report(node, arguments="", **env):
    return json.loads(node.ok(f"gpuleash report --json {arguments}", "root", **env))


@pytest.fixture
def over(tmp_path, capsys):
    """Reports on one log with these bytes."""

    def run(data, *arguments, as_json=True, code=0):
        (tmp_path / "log").write_bytes(data)
        assert cli.main(["report", str(tmp_path / "log"), *arguments, *["--json"] * as_json]) == code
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
    assert (total["would_end"], total["ended"], total["would_reclaim_mib"]) == (5, 0, 4104)
    assert "Mode=enforce would have ended 5 processes in 1 leak." in cluster.ok("gpuleash report", "root")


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
        *(
            timed("12:00", -1),
            timed("12:00", float("nan")),
            timed("12:00", 1, leak=[]),
            followed("12:00", 1, leak=None),
            timed("12:00", 1, pinned_from=9, pinned_until=8),
            timed("12:00", 1, pinned_from=9),
            timed("12:00", 1, worked="no"),
            timed("12:00", 1, script=[]),
            timed("12:00", 1, devices=[0]),
        ),
    ],
    ids=lambda line: str(len(line)),
)
def test_a_damaged_line_is_counted_and_adds_nothing(over, line):
    document = over(leak() + line + b"\n" + leak())
    assert (document["damaged_lines"], document["total"]["ended"], document["total"]["reclaimed_mib"]) == (1, 4, 200)


def test_what_precedes_the_cut_in_a_compressed_log_counts(over):
    data = gzip.compress(leak(), mtime=0) + gzip.compress(leak() * 50)[:30]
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
    counts |= {"dead_ranks": 0, "rank_would_end": 0, "rank_would_reclaim_mib": None}
    assert over(log)["total"] == {"leaks": 4, "gpu_hours": 0, "reclaimed_mib": None, "would_reclaim_mib": 100, **counts}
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
    assert "the first 20 of 30" in shown and shown.partition("By job")[2].count(r"[/b]\x1b[2J\ud800") == 20
    assert over(log, "--top", "0", as_json=False).partition("By job")[2].count("[/b]") == 30


AUDITED = {"outcome": "would-end", "mode": "audit", "reclaimed_mib": {}}


def figures(document, *keys):
    return tuple(document["total"][key] for key in keys)


def test_a_leak_that_was_audited_followed_and_ended_counts_once_in_any_order(over):
    events = [timed("10:00", 0, **AUDITED), followed("11:00", 1), timed("13:00", 3)]
    for order in itertools.permutations(events):
        total = figures(over(b"".join(order)), "leaks", "gpu_hours", "ended", "would_end", "would_reclaim_mib")
        assert total == (1, 3, 2, 0, None)


def test_a_leaks_processes_add_up_over_its_events(over):
    log = timed("09:00", 0, processes=1) + timed("10:00", 0, processes=9, **AUDITED)
    log += timed("11:00", 1, processes=3) + timed("11:00", 1, processes=2, outcome="finished", reclaimed_mib={})
    assert figures(over(log), "leaks", "gpu_hours", "ended", "finished", "would_end") == (1, 1, 4, 2, 4)


def test_gpu_hours_go_by_user_program_node_and_gpu(over):
    log = timed("12:00", 2, gpus=[0, 1]) + timed("12:00", 1, node="node2")
    log += timed("12:00", 8, leak="b", uid=6002, user="ben", program=None, name="hip", gpus=[], reclaimed_mib={})
    document = over(log + timed("12:00", 0, leak="c", gpus=[], reclaimed_mib={}))

    def hours(key):
        return [(row[key], row["gpu_hours"]) for row in document[f"by_{key}"]]

    assert figures(document, "leaks", "gpu_hours") == (4, 13)
    assert hours("user") == [("ben", 8), ("ana", 5)]
    assert hours("program") == [("hip", 8), ("/usr/bin/python3", 5)]
    assert hours("node") == [("node1", 12), ("node2", 1)]
    assert hours("gpu") == [(0, 2), (1, 2), (0, 1)]
    assert "Leaks pinned 13.00 GPU-hours" in over(log, as_json=False)


@pytest.mark.parametrize(
    ("since", "before", "expected"),
    [
        ("09:00", "11:00", (1, 1, 2)),
        ("11:00", "11:30", (1, 0.5, 0)),
        ("13:00", "20:00", (1, 1, 0)),
        ("08:00", "09:00", (0, 0, 0)),
        ("14:00", "20:00", (0, 0, 0)),
    ],
)
def test_only_the_hours_within_the_period_count(over, since, before, expected):
    """It pinned its GPU from 10:00 to 14:00, and was last seen at 18:00."""
    log = timed("10:00", 0, **AUDITED) + followed("12:00", 2) + followed("18:00", 4, gone=True)
    period = "--since", f"2026-03-01T{since}Z", "--until", f"2026-03-01T{before}Z"
    assert figures(over(log, *period), "leaks", "gpu_hours", "would_end") == expected
    assert ("No leaks" in over(log, *period, as_json=False)) == (not expected[0])


def column(document, table, figure):
    return {row[table]: row[figure] for row in document[f"by_{table}"]}


def test_a_gpus_time_counts_once_in_the_total_and_in_each_row_in_any_order(over):
    events = [
        spanned("a", 1, 5, script="a.py", reason="job-over"),
        spanned("b", 2, 3, script="b.py", reason="job-over"),
        spanned("c", 4, 7, script="a.py", reason="step-over", gpus=[0, 1], job=42),
        spanned("d", 9, 10, script="b.py", reason="step-over", uid=6002, user="ben", job=43),
    ]
    for order in itertools.permutations(events):
        document = over(b"".join(order) + spanned("a", 1, 5, node="node2", script="a.py", reason="job-over"))
        assert figures(document, "leaks", "gpu_hours") == (5, 14)
        assert column(document, "user", "gpu_hours") == {"ana": 13, "ben": 1}
        assert column(document, "script", "gpu_hours") == {"a.py": 13, "b.py": 2}
        assert column(document, "program", "gpu_hours") == {"/usr/bin/python3": 14}
        assert column(document, "reason", "gpu_hours") == {"job-over": 8, "step-over": 7}
        assert column(document, "node", "gpu_hours") == {"node1": 10, "node2": 4}
        assert column(document, "job", "gpu_hours") == {41: 8, 42: 6, 43: 1}
        assert [row["gpu_hours"] for row in document["by_gpu"]] == [7, 4, 3]
    period = "--since", "2026-03-01T02:30Z", "--until", "2026-03-01T04:30Z"
    assert figures(over(b"".join(events), *period), "leaks", "gpu_hours") == (3, 2.5)


def test_old_logs_count_a_gpus_time_once_though_a_leak_was_heard_of_late(over):
    """Both pinned it from 10:00 to 12:00. An upgrade came before the third had gone, at 13:00."""
    log = timed("10:00", 0, **AUDITED) + followed("18:00", 2, gone=True) + timed("12:00", 2, leak="b")
    assert figures(over(log), "leaks", "gpu_hours") == (2, 2)
    log += timed("11:00", 0, leak="c", **AUDITED) + spanned("c", 11, 13)
    assert figures(over(log), "leaks", "gpu_hours") == (3, 3)


def test_a_holder_of_only_nvidiactl_is_charged_for_no_gpu(over):
    log = timed("12:00", 1, devices=["nvidiactl"], gpus=[], held_mib={"0": 4096, "1": 0}, **AUDITED)
    assert over(log)["by_gpu"] == []
    assert figures(over(log), "would_end", "gpu_hours", "would_reclaim_mib") == (2, 0, None)
    assert "None of them was seen to pin GPU memory." in over(log, as_json=False)


def test_a_leak_goes_by_its_script_or_else_its_program_or_else_its_name(over):
    log = timed("10:00", 1, script=None, **AUDITED) + followed("11:00", 2, script="/home/ana/train.py")
    log += timed("12:00", 1, leak="b", script="torch.distributed.run", reason="step-over")
    log += timed("12:00", 1, leak="c") + leak()
    scripts = "/home/ana/train.py", "torch.distributed.run", "/usr/bin/python3", "python"
    assert column(over(log), "script", "leaks") == dict.fromkeys(scripts, 1)
    shown = over(log, as_json=False)
    assert "torch.distributed.run" in shown.partition("By script")[2]
    assert "its step is over" in shown.partition("By reason")[2]


def test_an_audit_leads_with_what_would_end_what_it_frees_and_what_was_at_work(over):
    log = spanned("a", 1, 2, script="save.py", worked=False, **AUDITED) + followed("23:30", 1, worked=True)
    log += spanned("b", 1, 3, script="save.py", worked=True, job=40, **AUDITED)
    log += spanned("c", 1, 2, worked=False, **AUDITED) + spanned("d", 1, 2, worked=None, **AUDITED)
    log += spanned("ended", 5, 9, script="other.py", worked=True)
    assert over(log)["audit"] == {"leaks": 4, "gpu_hours": 2, "worked": 2, "idle": 1, "not_watched": 1}
    assert [" ".join(line.split()) for line in over(log, as_json=False).splitlines()[:11]] == [
        "Mode=enforce would have ended 8 processes in 4 leaks. Mode=audit signalled nothing.",
        "That would have freed 400 MiB of GPU memory in all. Left running, they pinned 2.00 GPU-hours.",
        "2 leaks went on computing or writing after the step or job had ended.",
        "Enforcing would cut that work short, so look at it first, with `gpuleash report --job ID`.",
        "1 leak did no work while gpuleash watched.",
        "The log does not say whether 1 leak did any work.",
        "",
        "Seen to work",
        "USER SCRIPT LAST JOB ON LEAKS WOULD END",
        "ana save.py 41 node1 2 4",
        "",
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (AUDITED | {"reap_at": "step"}, (1, 0, None, 2, 100)),
        (AUDITED | {"reap_at": "job"}, (1, 0, None, 2, 100)),
        (AUDITED | {"reap_at": "rank"}, (1, 2, 100, 0, None)),
        (AUDITED, (1, 2, 100, 0, None)),
        ({"reap_at": "rank"}, (1, 0, None, 0, None)),
        (AUDITED | {"reap_at": "step", "reason": "step-over"}, (0, 2, 100, 0, None)),
    ],
)
def test_a_dead_rank_is_credited_to_enforce_only_where_reap_at_is_rank(over, fields, expected):
    log = spanned("a", 1, 2, **{"reason": "dead-rank"} | fields)
    keys = "dead_ranks", "would_end", "would_reclaim_mib", "rank_would_end", "rank_would_reclaim_mib"
    assert figures(over(log), *keys) == expected
    shown = over(log, as_json=False)
    assert shown.startswith("Mode=enforce would have ended 2") == bool(expected[1])
    assert shown.startswith("Mode=enforce with ReapAt=rank would have ended 2") == bool(expected[3])


def test_a_dead_rank_counts_once_whatever_its_step_leaves_later(over):
    log = timed("10:00", 0, reason="dead-rank", reap_at="step", processes=4, **AUDITED)
    log += followed("11:00", 1, reason="dead-rank", reap_at="step")
    log += timed("12:00", 2, reason="step-over", reap_at="step", processes=1, **AUDITED)
    assert figures(over(log), "leaks", "dead_ranks", "rank_would_end", "would_end") == (1, 1, 4, 1)
    told = over(log + verdict(7, mode="audit", reason="dead-rank"), "--job", "41", as_json=False).splitlines()[0]
    assert "that Mode=enforce with ReapAt=rank would have ended" in told


def test_leaks_that_outgrow_the_cache_add_up_the_same(over, monkeypatch):
    log = b"".join(spanned(str(job), job % 7, 8, job=job, script=f"{job % 50}.py") for job in range(1, 1201))
    whole = over(log)
    monkeypatch.setattr(spool, "CACHE_KIB", 16)
    assert over(log) == whole and len(whole["by_job"]) == 1200


def test_a_table_that_is_printed_in_parts_loses_no_row(over, monkeypatch):
    monkeypatch.setattr(show, "PAGE_ROWS", 2)
    shown = over(b"".join(leak(job=job) for job in range(1, 6)), "--top", "9" * 30, as_json=False)
    assert [line.split()[0] for line in shown.splitlines() if "python" in line and "ana" in line] == list("12345")


def test_with_no_room_to_sort_it_says_what_to_set(node):
    node.write("big.gz", gzip.compress(timed("12:00", 1, script="x" * 100000)) * 300)
    done = node.run("trap '' XFSZ; (ulimit -f 100; gpuleash report big.gz 2>&1; echo code $?) | cat")
    assert done.out.startswith("gpuleash: cannot sort the log") and "TMPDIR" in done.out and "code 1" in done.out


def test_old_leaks_count_with_no_hours_and_the_report_says_so(over):
    log = leak() + leak() + timed("12:00", 1)
    assert (figures(over(log), "leaks", "gpu_hours"), over(log)["untimed_leaks"]) == ((3, 1), 2)
    assert "GPU-hours leave out 2 leaks" in over(log, as_json=False)
    assert "leave out" not in over(timed("12:00", 1), as_json=False)


def test_warn_counts_as_audit_does(over):
    shown = over(timed("12:00", 1, **AUDITED | {"mode": "warn"}), as_json=False)
    assert shown.startswith("Mode=enforce would have ended 2 processes in 1 leak. Mode=warn signalled nothing.")


def test_a_name_from_any_of_a_leaks_events_selects_all_of_it(over):
    log = followed("13:00", 3, user=None) + timed("10:00", 0, array="40_1", **AUDITED)
    assert [over(log, *how)["total"]["gpu_hours"] for how in (("--user", "ana"), ("--job", "40_1"))] == [3, 3]


@pytest.mark.parametrize("job", ["41", "40_1"])
def test_a_jobs_story_has_each_process_with_its_reason_and_signals(over, job):
    task, sibling = {"array": "40_1"}, {"job": 42, "array": "40_2"}
    log = verdict(7, action="spare", why="it is kept", time="2026-03-01T11:00:00Z", **task) + verdict(7, **task)
    log += verdict(8, action="spare", reason="exempt", why="it is exempt", **task) + verdict(9, **sibling)
    log += signal("SIGTERM", [7], **task) + signal("SIGKILL", [7], "12:02") + signal("SIGTERM", [9], **sibling)
    assert [" ".join(line.split()) for line in over(log, "--job", job, as_json=False).splitlines()[:7]] == [
        "Step 40_1.0 on node1, user ana: 1 process signalled, because its job is over (job-over)",
        "PID DECIDED SIGNALS COMMAND",
        "7 2026-03-01T12:00:00Z SIGTERM at 2026-03-01T12:01:00Z, SIGKILL at 2026-03-01T12:02:00Z python train7.py",
        "",
        "Step 40_1.0 on node1, user ana: 1 process spared, because it is exempt (exempt)",
        "PID DECIDED SIGNALS COMMAND",
        "8 2026-03-01T12:00:00Z none python train8.py",
    ]
    assert "one of its tasks: 40_1, 40_2" in over(log, "--job", "40", as_json=False)


def test_a_signal_goes_to_the_process_that_had_the_pid_on_that_node_at_that_time(over):
    log = verdict(7, start=6, time="2026-03-01T13:00:00Z") + signal("SIGKILL", [7], "13:01")
    log += verdict(7) + verdict(7, node="node2") + signal("SIGTERM", [7, 8])
    told = [(p["node"], p["pid"], [s["signal"] for s in p["signals"]]) for p in over(log, "--job", "41")["processes"]]
    assert told == [("node1", 7, ["SIGTERM"]), ("node1", 7, ["SIGKILL"]), ("node1", 8, ["SIGTERM"]), ("node2", 7, [])]


def test_a_story_lists_every_process_and_users_text_stays_text(over):
    log = b"".join(verdict(pid, mode="audit", command="[/b]\x1b[2J\n") for pid in range(1, 31))
    shown = over(log, "--job", "41", as_json=False)
    assert shown.count(r"[/b]\x1b[2J\n") == 30 and "30 processes left running under Mode=audit" in shown
    assert "names no process of job 5_1" in over(log, "--job", "5_1", as_json=False)


def test_the_story_of_a_real_leak(cluster):
    job = cluster.submit("hold leak --stubborn")
    pid = cluster.pid("leak")
    cluster.wait_gone(job)
    lines = cluster.ok(f"gpuleash report --job {job}", "root").splitlines()
    (row,) = [line for line in lines if line.split()[:1] == [str(pid)]]
    assert "SIGTERM at " in row and "SIGKILL at " in row and "hold" in row


@pytest.mark.parametrize(
    "front",
    [
        b"node1: ",
        b"[pod/slurmd-0/slurmd] 2026-03-01T12:00:00.1Z ",
        b"logs/node1.jsonl:",
        b"---------------\nnode[1-2] (2)\n---------------\n",
    ],
)
def test_what_gathered_the_logs_is_not_damage(over, front):
    document = over(front + leak() + front + leak(node="node2"))
    assert (document["total"]["leaks"], document["damaged_lines"]) == (2, 0)


@pytest.mark.parametrize(
    "data", [b"node1: cat: Permission denied\n", b"---\nnode1\n", leak(version=2), gzip.compress(leak(), mtime=0)[:20]]
)
def test_input_with_no_event_in_it_is_an_error(over, data):
    assert over(data, as_json=False, code=1) == ""
    assert over(data, code=1)["files"][0]["error"]


def test_it_does_not_say_no_leaks_of_what_it_could_not_read(over, node):
    assert over(leak(event="notice") + leak()[:50], as_json=False).startswith("The report is incomplete.")
    assert node.ok("true | gpuleash report -").startswith("Standard input was empty.")


def test_a_log_that_is_a_pipe_is_not_read(node):
    node.configure("LogFile=/run/pipe")
    done = node.run("mkfifo /run/pipe; gpuleash report", "root")
    assert (done.code, done.out) == (1, "") and "| gpuleash report -" in done.err


@pytest.mark.parametrize("release", ["51dd028", "0275bce", "a28d094"])
def test_a_log_of_an_earlier_release_reads_as_the_last_release_read_it(over, release):
    """Each log is of real jobs under that commit. Beside it is a28d094's `report --json` of it."""
    stored = Path(__file__).with_name("stored")
    expected = json.loads((stored / f"{release}.report.json").read_text())
    found = over((stored / f"{release}.jsonl").read_bytes())
    assert expected["total"]["leaks"] == 3 and {key: found[key] for key in expected} == expected


def test_processes_that_are_logged_again_count_once(over):
    first, again = timed("12:00", 1, members=[[7, 1], [8, 1]]), timed("12:01", 1, members=[[8, 1], [9, 1]])
    total = over(first + again)["total"]
    assert (total["leaks"], total["ended"], total["reclaimed_mib"]) == (1, 3, 100)


def test_the_leaks_of_doctors_proof_are_nobodys(over):
    assert over(leak(name="gpuleash-proof") + leak(job=42))["total"]["leaks"] == 1
