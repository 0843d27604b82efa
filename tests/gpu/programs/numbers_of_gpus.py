"""Prints, as JSON, CUDA's GPUs in its order, each with the minor that NVML gives for its UUID."""

import json

from gpuleash.cli.gpu_check.cuda import Driver
from gpuleash.node import nvml

minors = {gpu.uuid: gpu.minor for gpu in nvml.read_once(60)}
driver = Driver()
devices = [driver.choose(ordinal) for ordinal in range(driver.count())]
print(json.dumps([{**device._asdict(), "minor": minors[device.uuid]} for device in devices]))
