"""Ranks have every GPU open, Slurm's index is not the minor, and a finished job may have yet to open its GPU."""

import pytest

from cluster.scenes import FOR_EVER, act
from lab.node import MINORS


def test_a_rank_that_has_every_gpu_open_goes_beside_its_users_other_job(boot):
    cluster = boot()
    cluster.submit(f"hold sibling --attached --gpu {MINORS[0]}")
    cluster.pid("sibling")
    cluster.complete(f"hold leak --gpu {MINORS[1]}")
    assert not cluster.pinned(MINORS[1]) and cluster.untouched("sibling")
    assert [leak["gpus"] for leak in cluster.log("leak")] == [[MINORS[1]]]


@pytest.mark.parametrize("scope", ["all", "gpu"])
def test_a_run_that_opens_the_next_users_gpu_after_its_job_has_ended_goes_at_once(boot, scope):
    cluster = boot(f"{FOR_EVER} Scope={scope}")
    cluster.complete(act("late", "fork(); ready(); write(unless='go'); gpu(0); write()"))
    cluster.submit("touch began; await end", "ben")
    cluster.wait_file("began")
    cluster.write("go", "")
    cluster.wait_dead(cluster.pid("late"))
    assert cluster.signals("late") == ["TERM"]


def test_a_python_service_is_exempt_by_its_script(boot):
    cluster = boot()
    cluster.configure(f"GraceSeconds=1 ExemptPrograms={cluster.directory}/bin/hold")
    cluster.complete("hold service; " + act("other", "detach(); gpu(1); ready(); idle()"))
    assert cluster.untouched("service") and not cluster.pinned(1)
