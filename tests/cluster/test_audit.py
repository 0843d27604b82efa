"""What an audit gives an admin to decide on, and what monitoring sees of a leak that stays."""

from cluster.scenes import act, wait_sweeps


def test_it_tells_a_leak_that_works_from_one_that_is_idle_and_names_the_script_and_the_pinned_gpu(boot):
    cluster = boot("Mode=audit Scope=gpu")
    jobs = [cluster.complete(each) for each in (act("busy", "detach(); gpu(2); ready(); write()"), "hold idle --gpu 3")]
    wait_sweeps(cluster)
    events = [event for event in cluster.log() if event["event"] in ("leak", "followed")]
    busy, idle = ([event for event in events if event["job"] == job][-1] for job in jobs)
    assert (busy["worked"], busy["gpus"], busy["script"]) == (True, [2], f"{cluster.directory}/bin/act")
    assert (idle["worked"], idle["gpus"], idle["script"]) == (False, [3], f"{cluster.directory}/bin/hold")


def test_the_gauge_and_status_check_show_a_leftover_for_as_long_as_it_holds_a_gpu(boot):
    cluster = boot("Mode=audit GraceSeconds=0 MetricsFile=/run/m.prom")

    def seen():
        cluster.ok("gpuleash health", "root")
        gauge = cluster.ok("sed -n 's/^gpuleash_leftover_holders //p' /run/m.prom")
        return int(gauge), cluster.run("gpuleash status --check", "root").code

    cluster.submit("hold running --gpu 1; await end", "ben")
    cluster.complete("hold leak; hold no-gpu --gpu none")
    assert seen() == (1, 1)
    cluster.kill(cluster.pid("leak"))
    cluster.wait_free()
    assert seen() == (0, 0)
