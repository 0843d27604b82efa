import gzip
import json

from lab.product import CHECKOUT

ROTATE = "logrotate --force --state /run/logrotate.status /run/logrotate.conf"


def leaks(node):
    """The job of each leak, by file."""
    found = {}
    for path in node.path("/var/log").glob("gpuleash.jsonl*"):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            found[path.name] = [event["job"] for event in map(json.loads, file) if event["event"] == "leak"]
    return found


def install_rule(cluster):
    cluster.write("/run/logrotate.conf", (CHECKOUT / "packaging/logrotate").read_text())


def test_the_log_is_rotated_and_then_compressed_and_the_hooks_start_a_new_one(cluster):
    install_rule(cluster)
    cluster.ok("chgrp gpud /var/log; chmod 775 /var/log", "root")  # As on Ubuntu, where syslog's group writes there.
    for name in "abc":
        cluster.ok(ROTATE, "root")
        cluster.wait_gone(cluster.submit(f"hold {name}"))
    assert leaks(cluster) == {"gpuleash.jsonl.2.gz": [1], "gpuleash.jsonl.1": [2], "gpuleash.jsonl": [3]}
    assert cluster.ok("stat -c '%a %U' /var/log/gpuleash.jsonl* | sort -u") == "640 root"
    assert json.loads(cluster.ok("gpuleash report --json", "root"))["total"]["leaks"] == 3


def test_a_sweep_under_way_goes_on_in_the_new_log(cluster):
    install_rule(cluster)
    cluster.configure("GraceSeconds=600")
    job = cluster.submit("hold a --stubborn")
    cluster.wait_file("a.signals")
    cluster.ok(ROTATE, "root")
    cluster.kill(cluster.pid("a"))
    cluster.wait_gone(job)
    assert leaks(cluster) == {"gpuleash.jsonl.1": [], "gpuleash.jsonl": [job]}
