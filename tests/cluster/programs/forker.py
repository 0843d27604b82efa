"""A daemon with no GPU that forks short-lived children until the file `stop` is there. It writes how they ended."""

import os
import time
from pathlib import Path

os.setsid()
if os.fork():
    os._exit(0)
statuses = set()
while not os.path.exists("stop"):
    if os.fork() == 0:
        time.sleep(0.002)
        os._exit(0)
    statuses.add(os.wait()[1])
Path("statuses").write_text(str(sorted(statuses)))
