"""The recipes of docs/monitoring.md, with the page's own text."""

import re

import pytest

from lab.product import CHECKOUT, call

PAGE = (CHECKOUT / "docs/monitoring.md").read_text()
STATUS, REPORT = re.findall(r"```sh\n(clush .*?)```", PAGE, re.DOTALL)
# clush ends ssh's arguments with the host and the command.
SSH = """#!/bin/bash
declare -A inits=({inits})
exec nsenter -t "${{inits[${{@: -2:1}}]}}" -p -m -n -u -i bash -c "${{@: -1}}"
"""


@pytest.fixture
def shell(boot, product, tmp_path):
    """Runs a script beside two nodes. One has a leak under audit mode, and one a live job and a stray."""
    cluster = boot("Mode=audit", nodes=2)
    cluster.wait_gone(cluster.submit("hold leak --workers 126", options="-w node1"))
    cluster.submit("hold live --attached --gpu 1", options="-w node2")
    cluster.pid("live")
    cluster.nodes[1].ok("hold stray --gpu 2", "ben")
    ssh = tmp_path / "ssh"
    ssh.write_text(SSH.format(inits=" ".join(f"[{node.name}]={node.init}" for node in cluster.nodes)))
    ssh.chmod(0o755)
    (tmp_path / "clush.conf").write_text(f"[Main]\nssh_path: {ssh}\n")
    env = {"PATH": f"{product.venv}/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
    clush = f'clush() {{ command clush --conf {tmp_path}/clush.conf --nostdin "$@"; }}'
    return lambda script: call("bash", "-o", "pipefail", "-c", f"{clush}; {script}", env=env)


def test_status_from_every_node_gives_the_rows_that_the_page_shows(shell):
    assert "```text\n" + "".join(sorted(shell(STATUS).splitlines(keepends=True))) + "```" in PAGE


def test_the_logs_of_every_node_make_one_report(shell):
    shell("clush -S -w node2 gpuleash health")
    report = shell(REPORT)
    assert "1 leak in the log of 2 nodes" in report
    assert "would have ended 127 processes" in report
