"""kernel.py CELL...: run each cell in a new Jupyter kernel, as after a restart, and print how it went."""

import queue
import sys

from jupyter_client.manager import start_new_kernel

for cell in sys.argv[1:]:
    manager, client = start_new_kernel(startup_timeout=80)
    client.execute(cell)
    outcome = "died"
    while outcome == "died" and manager.is_alive():
        try:
            reply = client.get_shell_msg(timeout=0.2)["content"]
        except queue.Empty:
            continue
        if "execution_count" in reply:
            outcome = reply.get("ename", "ok")
            manager.shutdown_kernel(now=True)
    client.stop_channels()
    print(outcome, flush=True)
