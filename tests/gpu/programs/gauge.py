"""`gauge.py UUID` prints what NVML says of a GPU, as JSON.

`gauge.py UUID MIB PID...` first kills those processes, and waits until no more than MIB are in use.
"""

import contextlib
import json
import os
import signal
import sys
import time

from gpuleash.node.nvml import Nvml

PATIENCE = 60
uuid, *release = sys.argv[1:]


def read(session):
    return next(gpu for gpu in session.read(PATIENCE) if gpu.uuid == uuid)


began = time.monotonic()
with contextlib.closing(Nvml()) as session:
    gpu = read(session)
    if release:
        most, *pids = map(int, release)
        began = time.monotonic()
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        while (gpu := read(session)).used_mib > most and time.monotonic() < began + PATIENCE:
            time.sleep(0.005)
    print(json.dumps({**gpu._asdict(), "seconds": round(time.monotonic() - began, 3)}))
