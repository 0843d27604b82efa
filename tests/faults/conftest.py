import pytest


@pytest.fixture
def boot(boot):
    """Each cluster has a live job beside the fault. In the end that job is untouched, and the node not drained."""
    booted = []

    def make(*arguments, **options):
        cluster = boot(*arguments, **options)
        bystander = "hold live-orphan --gpu 3; exec hold live-task --gpu 3 --attached"
        cluster.bystander = cluster.submit(bystander, options="")
        cluster.pid("live-task")
        booted.append(cluster)
        return cluster

    yield make
    for cluster in booted:
        assert cluster.untouched("live-task") and cluster.untouched("live-orphan")
        assert cluster.job_state(cluster.bystander) == "RUNNING"
        assert cluster.reason() == "none"
