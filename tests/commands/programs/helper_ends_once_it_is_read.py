import os
import sys
import time

from gpuleash.cli.status import census
from gpuleash.node import proc
from gpuleash.node.history import HELPER, History
from gpuleash.scan.quick import QuickScan

pid, history, scan = int(sys.argv[1]), History(shared=True), QuickScan.scan
key = pid, proc.stat(pid).start
history.add(key, HELPER)


def scan_and_end_it(self):
    snapshot = scan(self)
    assert snapshot.processes[pid].devices
    os.kill(pid, 9)
    while proc.is_alive(*key):
        time.sleep(0.01)
    history.drop(key, HELPER)
    return snapshot


QuickScan.scan = scan_and_end_it
print(*(holder["reason"] for holder in census.take()["gpus"][0]["holders"]))
