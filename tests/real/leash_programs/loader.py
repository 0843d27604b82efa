"""A rank with a DataLoader. It notes in gpu.log whether the GPU was free, and writes rankN.pid once it trains."""

import argparse
import fcntl
import os
import time

from gpuleash import leash

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--leash", choices=["none", "worker_init", "tie_workers", "tie_to_launcher"], default="none")
parser.add_argument("--method", default="fork")
args = parser.parse_args()
if args.leash == "tie_to_launcher" and __name__ == "__main__":
    leash.tie_to_launcher()
    leash.tie_workers()

import torch  # noqa: E402


class Samples(torch.utils.data.IterableDataset):
    """Tensors go through shared memory. The raw bytes go through a pipe, and are more than it holds."""

    def __iter__(self):
        while True:
            yield torch.randn(16), os.urandom(1 << 16)


def open_gpu():
    """Returns whether it was free. Like CUDA's fds, this one is inherited over fork and closed on exec."""
    fd = os.open("/dev/nvidia0", os.O_RDWR)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        fcntl.flock(fd, fcntl.LOCK_SH)
    return True


def own_init(worker_id):
    if args.method != "fork":  # As a worker that decodes on the GPU does.
        open_gpu()
    open(f"worker{worker_id}.began", "w").close()


def main():
    with open("gpu.log", "a+") as log:
        print("free" if open_gpu() else "pinned", file=log)
        log.seek(0)
        attempt = len(log.readlines()) - 1
    if args.leash == "tie_workers":
        leash.tie_workers()
    init = leash.worker_init(own_init) if args.leash == "worker_init" else own_init
    loader = torch.utils.data.DataLoader(
        Samples(), 4, num_workers=2, worker_init_fn=init, multiprocessing_context=args.method
    )
    torch.set_num_threads(1)
    model = torch.nn.Linear(16, 1)
    for step, (inputs, _) in enumerate(loader):
        model(inputs).square().mean().backward()
        time.sleep(0.2)
        if step == 4:
            with open("part", "w") as file:
                file.write(str(os.getpid()))
            os.rename("part", f"rank{attempt}.pid")


if __name__ == "__main__":
    main()
