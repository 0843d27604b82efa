from benchmarks.soak import soak


def test_a_short_soak_finds_nothing(boot):
    cluster = boot("GraceSeconds=1")
    findings = soak(cluster, jobs=40, seed=1)
    assert findings == dict.fromkeys(findings, 0)
    assert len([event for event in cluster.log("leak") if event["gpus"]]) >= 20
