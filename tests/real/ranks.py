"""How the tests crash a rank of programs/train.py."""

from lab.waiting import until

SLOW = 300  # Seconds, for what has to import torch several times.


def crash(node, name="rank0"):
    """Kill a rank that has stopped reading its batches, as it has whenever the model is the slower part.

    At least one worker then sticks on the pipe. One with nothing to deliver will exit. Returns all their pids.
    """
    rank = int(until(lambda: node.read(f"{name}.pid"), "the rank to train", SLOW))
    workers = node.read(f"{name}.workers").split()
    threads = " ".join(f"/proc/{pid}/task/*/wchan" for pid in workers)
    node.write(f"{name}.pause", "")
    node.wait_file(f"{name}.paused")
    until(lambda: "pipe_w" in node.run(f"cat {threads}", "root").out, "a worker to block")
    node.ok(f"rm {name}.pid {name}.paused; kill -KILL {rank}")
    return workers
