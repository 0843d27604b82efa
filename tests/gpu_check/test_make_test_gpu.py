"""Where `make test-gpu` cannot test, it says why, exits 0 and installs nothing."""

import pytest

from lab.files import program_text
from lab.node import Node
from lab.product import CHECKOUT

NO_CUDA = program_text(__file__, "make_test_gpu_no_cuda.py")


@pytest.mark.parametrize(
    ("before", "torch", "reason"),
    [
        ("rm /dev/nvidia[0-9]*", None, "this machine has no NVIDIA GPU"),
        ("true", None, "PyTorch is not installed for"),
        ("true", NO_CUDA, "PyTorch 2.0+cpu of /run/bare/bin/python can use no GPU"),
        ("true", "raise ImportError('libcudnn.so.9 is missing')", "ImportError: libcudnn.so.9 is missing"),
    ],
    ids=["no GPU", "no PyTorch", "no CUDA", "a broken PyTorch"],
)
def test_it_says_why_it_skipped(before, torch, reason):
    with Node() as node:
        node.write("/run/checkout/tests/gpu/run", (CHECKOUT / "tests/gpu/run").read_text(), 0o755)
        node.ok(f"{before}; /usr/bin/python3 -m venv --without-pip /run/bare", "root")
        if torch:
            node.write("/run/modules/torch.py", torch)
        env = {"GPU_PYTHON": "/run/bare/bin/python", "PYTHONPATH": "/run/modules"}
        said = node.ok("/run/checkout/tests/gpu/run /run/venv", "root", **env)
        assert said.startswith(f"test-gpu skipped: {reason}") and "\n" not in said
        assert not node.exists("/run/venv")
