import math
import os
import sys
import time

from gpuleash import cli
from gpuleash.kill import loop, signal


def prepare(sender, due):
    while due and not os.path.exists("client.pid"):
        open("call", "w").close()
        time.sleep(0.05)


signal.Sender.prepare, loop.STALE_SECONDS = prepare, math.inf
sys.exit(cli.main(["reap"]))
