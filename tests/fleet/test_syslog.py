import contextlib
import re
import socket

import pytest

NOTICE, WARNING = 29, 28  # With the daemon facility.


@pytest.fixture
def syslog(cluster):
    """The node's /dev/log."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as server:
        server.bind(str(cluster.path("/dev/log")))
        yield server


def received(server):
    """The priority and the text of each of gpuleash's messages."""
    messages = []
    with contextlib.suppress(BlockingIOError):
        while True:
            if found := re.fullmatch(r"<(\d+)>.{15} gpuleash\[\d+\]: (.*)", server.recv(1 << 16).decode(), re.DOTALL):
                messages.append((int(found[1]), found[2]))
    return messages


def test_a_leak_is_one_line_however_many_processes_it_has(cluster, syslog):
    cluster.ok("srun hold a --workers 20 --comm $'a\\n<0>evil'")
    cluster.wait_gone()
    messages = received(syslog)
    assert [text for priority, text in messages if priority == NOTICE] == [
        "ended 21 processes of step 1.0, user ana (GPU 0), and 4096 MiB came back"
    ]
    assert [text for _, text in messages] == [e["message"] for e in cluster.log() if e["event"] in ("leak", "notice")]


def test_a_clean_job_says_nothing(cluster, syslog):
    cluster.run_empty_job()
    assert received(syslog) == []


def test_a_log_that_cannot_be_written_is_reported_there(cluster, syslog):
    cluster.configure("LogFile=/var/log/missing/gpuleash.jsonl")
    cluster.ok("srun hold a")
    cluster.wait_gone()
    messages = received(syslog)
    assert (WARNING, "cannot write /var/log/missing/gpuleash.jsonl: No such file or directory") in messages
    assert (NOTICE, "ended 1 process of step 1.0, user ana (GPU 0), and 4096 MiB came back") in messages


def test_a_bad_settings_file_is_reported_there(cluster, syslog):
    cluster.configure("Mode=enforec")
    cluster.run_empty_job()
    messages = received(syslog)
    assert messages
    assert all(priority == WARNING and "gpuleash.conf, line 1" in text for priority, text in messages)


def test_a_syslog_daemon_that_stopped_reading_holds_up_no_job(cluster, syslog):
    with contextlib.ExitStack() as senders:
        while True:  # A sender's own buffer may fill before the receiver's queue does.
            sender = senders.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK))
            try:
                sender.sendto(b"x", syslog.getsockname())
            except BlockingIOError:
                break
        cluster.wait_gone(cluster.submit("hold a"))
        assert not cluster.pinned()
        assert [event["outcome"] for event in cluster.log("leak")] == ["ended"]
        assert "cannot write syslog: it hangs" in [event["message"] for event in cluster.log("notice")]
        assert cluster.reason() == "none"


def test_a_trespass_and_a_wait_are_notices(cluster, syslog):
    code = """
from gpuleash.report.log import Log
from gpuleash.settings import Settings
journal = Log(Settings(), "node1", "health")
for event in ("trespass", "followed", "waited"):
    journal.record(event, event)
journal.publish()
"""
    cluster.ok('python -c "$CODE"', "root", CODE=code)
    assert received(syslog) == [(NOTICE, "trespass"), (NOTICE, "waited")]
