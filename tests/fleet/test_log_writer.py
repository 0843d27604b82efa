"""The log as a file that many sweeps share, and as a pod's stdout."""

import json

import pytest

from lab.waiting import until

LOG = "/var/log/gpuleash.jsonl"
WRITE = """
import sys
from gpuleash.report.log import Log
from gpuleash.settings import Settings
journal = Log(Settings(log_file=sys.argv[1]), "node1", "epilog")
for _ in range(int(sys.argv[2])):
    {}
    journal.flush()
print(*(event["message"] for event in journal.events if event["event"] == "notice"), sep="", end="")
"""
ONE = 'journal.record("verdict", "x" * 3000)'


def write(node, path=LOG, times=1, record=ONE):
    """The writer prints its notices."""
    return node.start(f'python -c "$CODE" {path} {times}', "root", CODE=WRITE.format(record))


def finish(*writers):
    assert [(writer.wait().code, writer.out, writer.err) for writer in writers] == [(0, "", "")] * len(writers)


def events(text):
    assert text.endswith("\n")
    return [json.loads(line) for line in text[:-1].split("\n")]


class Pod:
    """A process whose stdout is a pipe to a reader. With `paused`, that reads nothing until the pod ends."""

    def __init__(self, node, user="root", paused=False):
        self._node = node
        reader = "until [ -e over ]; do sleep 0.05; done; " * paused + "cat >stdout"
        self._running = node.start(f"(echo $BASHPID >pod.pid; exec sleep 900) | ({reader})", user)
        self.path = f"/proc/{node.pid('pod')}/fd/1"

    def end(self):
        self._node.kill(self._node.pid("pod"))
        self._node.write("over", "")
        self._running.wait()
        return self._node.read("stdout")


def test_overlapping_writers_leave_no_empty_or_torn_line(node):
    finish(*[write(node, times=100, record=f"[{ONE} for _ in range(20)]") for _ in range(8)])
    assert len(events(node.read(LOG))) == 16000


def test_a_line_that_a_full_disk_cut_short_is_closed_once(node):
    node.ok("mount -o remount,size=8k /var/log", "root")
    assert "No space left" in write(node, times=3).wait().out
    cut = node.read(LOG)
    assert not cut.endswith("\n")
    node.ok("mount -o remount,size=1m /var/log", "root")
    finish(*[write(node) for _ in range(8)])
    assert len(events(node.read(LOG).removeprefix(f"{cut}\n"))) == 8


def test_a_user_cannot_stall_the_log_by_a_lock(node):
    finish(write(node))
    node.ok(f"chmod 644 {LOG}", "root")
    locks = f"f = open('{LOG}'); fcntl.flock(f, fcntl.LOCK_EX); fcntl.lockf(f, fcntl.LOCK_SH)"
    node.start(f'''python -c "import fcntl, time; {locks}; open('locked', 'w'); time.sleep(900)"''')
    node.wait_file("locked")
    assert "Permission denied" in node.run("cat /run/gpuleash/log.lock").err
    finish(write(node))
    assert len(events(node.read(LOG))) == 2


def test_the_log_is_written_without_a_writable_run(node):
    node.ok("mkdir /run/gpuleash; mount -t tmpfs -o ro,mode=755 lab /run/gpuleash", "root")
    finish(write(node))
    assert len(events(node.read(LOG))) == 1


def test_a_real_leak_is_logged_to_a_pods_stdout(cluster):
    pod = Pod(cluster)
    cluster.configure(f"GraceSeconds=1 LogFile={pod.path}")
    cluster.complete("hold leak")
    until(lambda: '"event":"leak"' in cluster.read("stdout"), "the leak to be logged")
    assert [event["outcome"] for event in events(pod.end()) if event["event"] == "leak"] == ["ended"]


def test_overlapping_bursts_of_long_events_reach_a_pipe_as_whole_lines(node):
    pod = Pod(node)
    node.ok(f"ln -s {pod.path} {LOG}; chmod 777 {pod.path}", "root")
    record = 'journal.record("signal", "", pids=list(range(20000))); '
    record += 'journal.record("verdict", "", pid=7, program="é" * 4000)'
    finish(*[write(node, times=3, record=record) for _ in range(4)])
    logged = events(pod.end())
    assert sorted(pid for event in logged for pid in event.get("pids", ())) == sorted(list(range(20000)) * 12)
    assert [(event["pid"], event["cut"]) for event in logged if event["event"] == "verdict"] == [(7, True)] * 12


def test_a_pipe_that_is_not_being_read_is_given_up_between_lines(node):
    pod = Pod(node, paused=True)
    assert "the pipe is full" in write(node, pod.path, times=1000).wait().out
    assert 0 < len(events(pod.end())) < 1000


def test_a_named_pipe_is_written_while_it_has_a_reader(node):
    node.ok("mkfifo -m 600 /run/pipe", "root")
    assert "nothing reads the pipe" in write(node, "/run/pipe").wait().out
    reader = node.start("exec <>/run/pipe; touch reading; head -1", "root")
    node.wait_file("reading")
    finish(write(node, "/run/pipe"))
    assert json.loads(reader.wait().out)["event"] == "verdict"


@pytest.mark.parametrize(
    ("user", "make", "why"),
    [
        ("ana", "mkfifo /tmp/log", "a user can write to /tmp/log"),
        ("ana", "ln -s $PIPE /tmp/log", "a user can write to /tmp/log"),
        ("root", "mkfifo -m 622 /tmp/log", "a user can write to /tmp/log"),
        ("root", "chown ana $PIPE; ln -s $PIPE /tmp/log", "the pipe is a user's"),
        ("root", "ln -s /dev/stdout /tmp/log", "goes to the job"),
        ("root", "ln -s /etc/hosts /tmp/log", "not a plain file"),
    ],
)
def test_the_log_goes_to_no_pipe_that_a_user_chose_or_has(node, user, make, why):
    pod = Pod(node)
    node.ok(make, user, PIPE=pod.path)
    assert why in write(node, "/tmp/log").wait().out
    assert pod.end() == ""
