"""What the programs do in place of CUDA, and how they talk to the tests."""

import fcntl
import os
import sys
import time

sys.path.append(os.path.expanduser("~/../bin"))
import cuda_rank


def open_gpu(number=0):
    """Like CUDA's fds, this one is inherited over fork and closed on exec. Raises if the GPU is still pinned."""
    fd = os.open(f"/dev/nvidia{number}", os.O_RDWR)
    deadline = time.monotonic() + 0.5  # A test's own probe holds the lock for an instant.
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise MemoryError(f"GPU {number} is out of memory") from None
            time.sleep(0.05)
    cuda_rank.take_memory(fd)
    show_context()


def show_context():
    """A fork inherits the nvidia-uvm fd, and not CUDA's thread."""
    cuda_rank.open_all()
    cuda_rank.start_polling()


def publish(path, text):
    with open(f"{path}.part", "w") as file:
        file.write(str(text))
    os.rename(file.name, path)


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.05)
