"""The README's way in, on a stock linuxproc cluster."""


def test_from_a_clone_to_a_green_doctor_and_a_reaped_leak_and_back(admin, clone, wheels):
    cluster = admin.cluster
    assert not admin.leak_is_ended("stock")
    for name in ("stock", "stock-job"):
        cluster.kill(cluster.pid(name))

    def make_install(version, options=""):
        done = cluster.start(f"umask 077; make -C {clone(version)} install WHEELS={wheels} {options}", "root").wait(600)
        assert done.code == 0, done.err
        assert admin.ok("gpuleash --version") == f"gpuleash {version}"
        return done.out

    admin.add_lines(make_install("1.1"))
    admin.ok("gpuleash doctor")
    assert admin.leak_is_ended("a")
    cluster.ok("/usr/local/bin/gpuleash status && srun --gpuleash=job true")

    job = cluster.submit("srun sh -c 'hold running; await go'")
    cluster.pid("running")
    admin.ok("mkdir -p /opt/slurm/include; cp -r /usr/include/slurm /opt/slurm/include")
    make_install("1.0", 'ARGS="--slurm-include /opt/slurm/include"')
    assert cluster.untouched("running")
    cluster.write("go", "")
    cluster.wait_gone(job)
    assert (cluster.job_state(job), cluster.pinned()) == ("COMPLETED", False)

    admin.ok("gpuleash uninstall")
    assert admin.slurm_works()
    assert not admin.leak_is_ended("b")
    admin.take_lines_out()
    admin.ok(f"make -C {clone('1.0')} uninstall")
    assert admin.added_files() == []
    assert admin.slurm_works()
