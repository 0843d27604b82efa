import pytest

METRICS = "/run/textfile/gpuleash.prom"


class Textfile:
    """A node's MetricsFile."""

    path = METRICS

    def __init__(self, node):
        self._node = node

    def text(self):
        return self._node.read(self.path)

    def series(self):
        samples = (line.split(" ") for line in self.text().splitlines() if not line.startswith("#"))
        return {name.removeprefix("gpuleash_"): int(value) for name, value in samples}

    def check(self):
        assert self.text()
        self._node.ok(f"promtool check metrics <{self.path}")


@pytest.fixture
def textfile(cluster):
    cluster.ok("mkdir /run/textfile", "root")
    cluster.configure(f"GraceSeconds=2\nMetricsFile={METRICS}\n")
    return Textfile(cluster)
