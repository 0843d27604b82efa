import json
import os
import subprocess

from gpuleash.node import proc
from gpuleash.node.examine import Examiner

open("/tmp/train.py", "w").write("gpu = open('/dev/full'); print(flush=True); open(0).read()")
child = subprocess.Popen(["python", "/tmp/train.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
child.stdout.readline()
found = Examiner(("/dev/full",)).examine(filter(None, map(proc.process, proc.pids())))[child.pid]
print(json.dumps([found.ppid == os.getpid(), sorted(found.devices), found.script, found.unseen]))
