import os
import resource
import sys
import threading
import time

files, threads, command = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
resource.setrlimit(resource.RLIMIT_NOFILE, (files + 100, files + 100))
for _ in range(files):
    os.set_inheritable(os.open("/etc/passwd", os.O_RDONLY), True)
if command:
    os.execvp(command[0], command)
for _ in range(threads - 1):
    threading.Thread(target=time.sleep, args=(900,)).start()
print("ready", flush=True)
time.sleep(900)
