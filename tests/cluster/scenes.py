"""What the tests of sparing and waiting share: actors, and ways to know that the sweeps have had their turn."""

import shlex

from lab.waiting import until

FOR_EVER = "GraceSeconds=3000"  # Whatever happens under it did not wait for the grace.


def act(name, code):
    """A command for tests/lab/programs/act."""
    return f"act {name} {shlex.quote(code)}"


def step(script, options=""):
    return f"srun {options} bash -c {shlex.quote(script)}"


def sweeps(node):
    """The pids of the hooks that are running, in the background or not."""
    return node.run("pgrep -u root -f '(epi|pro)log[.]py'", "root").out.split()


def wait_sweeps(node):
    until(lambda: not sweeps(node), "the sweeps to end")


def kill_sweeps(node):
    assert sweeps(node)
    while pids := sweeps(node):
        node.run(f"kill -KILL {' '.join(pids)}", "root")


def sweep_every_way(cluster):
    """A Prolog, an Epilog, `reap` and `health`, each to its end. An earlier sweep may stay, to watch a client."""
    earlier = set(sweeps(cluster))
    cluster.run_empty_job()
    cluster.ok("gpuleash reap && gpuleash health", "root")
    until(lambda: earlier.issuperset(sweeps(cluster)), "the sweeps to end")


def wait_verdict(node, name):
    pid = node.pid(name)
    return until(lambda: [event for event in node.log("verdict") if event["pid"] == pid], f"a verdict on {name}")[0]


def counted(node):
    """How many processes the log says have leaked."""
    return sum(leak["processes"] for leak in node.log("leak"))


def lines_of_gpuleash(text):
    return [line for line in text.splitlines() if "gpuleash:" in line]


def precede_epilog_script(node, line):
    """Have a line of shell run first whenever slurmd or the shim starts the epilog script."""
    first, _, rest = node.read(f"{node.hooks}/epilog").partition("\n")
    node.write("/run/epilog", f"{first}\n{line}\n{rest}", 0o755)
    node.ok(f"mount --bind /run/epilog {node.hooks}/epilog", "root")
