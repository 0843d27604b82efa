"""When has a leftover outlived SIGKILL, and is that grounds to drain the node?"""

import pytest

from gpuleash.kill import drain
from gpuleash.model import KILL, TERM
from lab.scene import EPILOG, GPU0, NOW, Disk, FakeSweep, helper, job, noted, process, scene, step

OVER = step(), job(ended=NOW)

# With these settings: the seconds after SIGKILL at which it is a survivor, and whether it then drains the node.
TABLE = {
    "a holder": (process(), {}, 60, True),
    "with KillWaitSeconds=3000": (process(), {"kill_wait_seconds": 3000}, 3000, True),
    "never in less than a second": (process(), {"kill_wait_seconds": 0}, 1, True),
    "with Drain=no": (process(), {"drain": False}, 60, False),
    "one that only its environment ties to a job": (process(of=0, job=1), {}, 60, False),
    "one whose GPU the driver is still freeing": (helper(100, exiting=True), {}, 60, True),
    "one with no GPU": (helper(100), {}, 2, False),
}


@pytest.mark.parametrize("name", TABLE)
def test_survivors(name):
    leftover, settings, seconds, drains = TABLE[name]
    disk, sent, had = Disk(), [], GPU0 if leftover.exiting else leftover.devices
    disk.notes.update(noted(TERM, leftover, devices=had) | noted(KILL, leftover))
    sweep = FakeSweep(disk, lambda: NOW, lambda *signal: sent.append(signal))
    sweep.turn(scene(leftover, *OVER, now=NOW + seconds - 0.25, settings=settings, **EPILOG))
    assert sweep.last.awaited and not sweep.last.survivors
    sweep.turn(scene(leftover, *OVER, now=NOW + seconds, settings=settings, **EPILOG))
    (survivor,) = sweep.last.survivors
    assert (drain.is_grounds(survivor), sweep.last.awaited, sent) == (drains, (), [])
