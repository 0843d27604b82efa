import os
import statistics
import time

for path in ["/dev/nvidia-uvm", *["/dev/nvidia0"] * 19, *["/etc/passwd"] * 77]:
    os.open(path, os.O_RDONLY)


def fork():
    began = time.process_time()
    child = os.wait4(os.fork() or os._exit(0), 0)[2]
    return time.process_time() - began + child.ru_utime + child.ru_stime


print(statistics.median(fork() for _ in range(50)))
