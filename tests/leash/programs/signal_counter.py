import os
import signal
import sys

from helpers import ready

received, wakeup = os.pipe2(0)
os.set_blocking(wakeup, False)
signal.set_wakeup_fd(wakeup)
for name in ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH", "RTMIN"]:
    signal.signal(signal.Signals["SIG" + name], lambda *_: None)
if sys.argv[1:]:
    os.setsid()
ready("counter")
while True:
    name = signal.Signals(os.read(received, 1)[0]).name[3:]
    with open("counter.signals", "a") as file:
        print(name, file=file)
