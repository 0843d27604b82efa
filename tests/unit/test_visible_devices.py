"""Which GPUs CUDA_VISIBLE_DEVICES is known to name."""

import pytest

from gpuleash.cli.reap import aim
from gpuleash.node.nvml import Gpu

GPUS = [
    Gpu(minor, f"GPU-{letter * 8}", "A100", smi_index=index)
    for index, (minor, letter) in enumerate(zip((2, 0, 1), "abc"))
]


@pytest.mark.parametrize(
    ("value", "minors"),
    [
        ("0", {2}),
        (" 1, 2 ", {0, 1}),
        ("GPU-bbbb,0", {0, 2}),
        ("", set()),
        ("1,-1,2", {0}),
        ("7", set()),
        ("GPU-", set()),
    ],
)
def test_entries_count_as_nvidia_smi_does_up_to_the_first_bad_one(value, minors):
    assert aim.visible({aim.VARIABLE: value}, GPUS) == minors


def test_among_mixed_models_a_number_names_a_gpu_only_in_the_order_of_the_bus():
    mixed = [GPUS[0]._replace(name="T4"), *GPUS[1:]]
    assert aim.visible({aim.VARIABLE: "0"}, mixed) is None
    assert aim.visible({aim.VARIABLE: "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, mixed) == {2}


def test_a_mig_instance_names_no_gpu_that_can_be_told():
    assert aim.visible({aim.VARIABLE: "MIG-aaaaaaaa"}, GPUS) is None
