from benchmarks import soak


def test_a_short_soak_finds_no_harm(boot):
    cluster = boot("GraceSeconds=3", soak.SLURM, prepare=soak.prepare)
    counts, findings = soak.soak(cluster, jobs=20, seed=1)
    assert findings == dict.fromkeys(findings, 0), cluster.records()
    assert counts["processes leaked"] >= 10 and counts["checkpoints"]
