import re
import time

import pytest

from lab.files import program_text
from lab.nvml import steer
from lab.product import CHECKOUT
from lab.waiting import until

ENDED = 'leaks_total{outcome="ended"}'
PROCESSES = 'leaked_processes_total{outcome="ended"}'
COUNT_DRAINS = program_text(__file__, "count_drains.py")


def leak(cluster, name, options=""):
    cluster.ok(f"srun hold {name} {options}")
    cluster.wait_gone()


def test_the_first_clean_job_writes_every_counter_at_zero(cluster, textfile):
    cluster.run_empty_job()
    textfile.check()
    series = textfile.series()
    assert {ENDED, "drains_total", 'reclaimed_bytes_total{gpu="3"}'} <= series.keys()
    assert set(series.values()) == {0}


def test_a_leak_is_counted_with_its_signals_and_the_memory_that_came_back(cluster, textfile):
    steer(cluster, held1=700)
    leak(cluster, "a", "--gpu 1 --workers 4")
    leak(cluster, "b", "--gpu 1 --stubborn")
    textfile.check()
    series = textfile.series()
    assert (series[ENDED], series[PROCESSES]) == (2, 6)
    assert series['signals_total{signal="SIGTERM"}'] == 6
    assert series['signals_total{signal="SIGKILL"}'] == 1
    assert series['reclaimed_bytes_total{gpu="1"}'] == 1400 << 20
    assert series['reclaimed_bytes_total{gpu="0"}'] == 0


def test_audit_mode_counts_a_leak_once_however_many_sweeps_see_it(cluster, textfile):
    cluster.configure(f"Mode=audit\nMetricsFile={textfile.path}\n")
    leak(cluster, "a")
    cluster.run_empty_job()
    cluster.ok("gpuleash health", "root")
    assert textfile.series()['leaks_total{outcome="would-end"}'] == 1
    assert textfile.series()[ENDED] == 0


def test_jobs_that_end_together_are_each_counted_once(cluster, textfile):
    jobs = 8
    for job in range(jobs):
        cluster.submit(f"hold j{job} --workers 2; await go", options="-n 1")
    for job in range(jobs):
        cluster.pid(f"j{job}")
    cluster.write("go", "")
    cluster.wait_gone()
    textfile.check()
    assert (textfile.series()[ENDED], textfile.series()[PROCESSES]) == (len(cluster.log("leak")), 3 * jobs)
    assert textfile.series()["notices_total"] == len(cluster.log("notice"))


def test_concurrent_writers_lose_no_count_and_a_reader_never_sees_half_a_file(node):
    writers = [node.start('python -c "$CODE"', "root", CODE=COUNT_DRAINS) for _ in range(8)]
    until(lambda: node.read("/run/m.prom"), "the first write")
    seen = {node.read("/run/m.prom")}
    while any(writer.code is None for writer in writers):
        seen.add(node.read("/run/m.prom"))
    assert [(writer.code, writer.err) for writer in writers] == [(0, "")] * 8
    assert all(text.endswith("\ngpuleash_survivors 0\n") for text in seen)
    assert "\ngpuleash_drains_total 800\n" in node.read("/run/m.prom")
    assert not list(node.path("/run").glob(".m.prom*"))


def test_health_sets_the_gauges_and_later_hooks_keep_them(cluster, textfile):
    cluster.ok("hold stray")
    began = int(time.time())
    cluster.ok("gpuleash health", "root")
    leak(cluster, "a", "--gpu 1")
    textfile.check()
    assert textfile.series()["unowned_holders"] == 1
    assert began <= textfile.series()["last_health_timestamp_seconds"] <= time.time()
    cluster.kill(cluster.pid("stray"))
    cluster.wait_free()
    cluster.ok("gpuleash health", "root")
    assert textfile.series()["unowned_holders"] == 0


def test_a_process_name_never_reaches_the_file(cluster, textfile):
    leak(cluster, "a", "--comm $'x\"} 1\\nevil 9'")
    textfile.check()
    assert textfile.series()[ENDED] == 1
    assert "evil" not in textfile.text()


def test_a_dry_run_counts_nothing(cluster, textfile):
    cluster.configure(f"Mode=off\nMetricsFile={textfile.path}\n")
    leak(cluster, "a")
    cluster.configure(f"MetricsFile={textfile.path}\n")
    assert "would end 1 process" in cluster.ok("gpuleash reap --dry-run", "root")
    assert not cluster.exists(textfile.path)


def test_damaged_lines_are_dropped_and_the_rest_go_on_counting(cluster, textfile):
    leak(cluster, "a")
    cluster.write(textfile.path, textfile.text() + 'gpuleash_leaks_total{outcome="en 5\n\0\0\ngpuleash_drains_total 1')
    leak(cluster, "b")
    textfile.check()
    assert (textfile.series()[ENDED], textfile.series()["drains_total"]) == (2, 0)


def test_counters_start_again_when_the_file_is_lost_or_a_user_could_write_it(cluster, textfile):
    leak(cluster, "a")
    for spoil in (": >$F", "head -c 900 /dev/zero >$F", "truncate -s 5 $F", "chown ana $F"):
        cluster.ok(spoil, "root", F=textfile.path)
        leak(cluster, "b")
        assert textfile.series()[ENDED] == 1, spoil
    textfile.check()


@pytest.mark.parametrize(
    "make", ["echo 'node_site_metric 1' >$F", "mknod $F c 1 3", "mkfifo $F", "ln -s /etc/hosts $F", "rmdir ${F%/*}"]
)
def test_a_wrong_path_is_reported_and_left_as_it_is_and_the_leak_still_ends(cluster, textfile, make):
    look = "stat -c '%i %F %s' $F || true"
    before = cluster.ok(f"{make}; {look}", "root", F=textfile.path)
    leak(cluster, "a")
    assert not cluster.pinned()
    assert cluster.ok(look, "root", F=textfile.path) == before
    assert any(event["message"].startswith(f"cannot write {textfile.path}: ") for event in cluster.log("notice"))


def test_the_docs_name_the_metrics_that_a_node_writes(cluster, textfile):
    cluster.ok("gpuleash health", "root")
    written = set(re.findall(r"^gpuleash_\w+", textfile.text(), re.MULTILINE))
    assert set(re.findall(r"gpuleash_\w+", (CHECKOUT / "docs/monitoring.md").read_text())) == written


@pytest.mark.parametrize("name", ["trespassing_jobs", "leftover_holders"])
def test_what_is_counted_now_is_a_gauge(node, name):
    code = f"""
from gpuleash.report.log import Log
from gpuleash.settings import Settings
journal = Log(Settings(metrics_file="/run/m.prom"), "node1", "health")
journal.gauges["{name}"] = 2
journal.publish()
"""
    node.ok('python -c "$CODE" && promtool check metrics </run/m.prom', "root", CODE=code)
    assert f"# TYPE gpuleash_{name} gauge\ngpuleash_{name} 2\n" in node.read("/run/m.prom")
