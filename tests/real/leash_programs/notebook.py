"""notebook.py CELL...: run the cells in a real Jupyter kernel, and interrupt each once it trains."""

import os
import sys
import time

from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(startup_timeout=80)
handlers = "import signal; assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL"
for attempt, cell in enumerate(sys.argv[1:]):
    request = client.execute(cell, stop_on_error=False)
    while not os.path.exists(f"rank{attempt}.pid"):
        time.sleep(0.05)
    manager.interrupt_kernel()
    while (reply := client.get_shell_msg())["parent_header"]["msg_id"] != request:
        continue  # A slow start leaves spare answers to kernel_info.
    print(reply["content"].get("ename"), client.execute_interactive(handlers)["content"]["status"])
manager.shutdown_kernel(now=True)
