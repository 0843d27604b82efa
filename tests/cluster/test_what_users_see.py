"""The line on stderr, the option, and everything that must stay as it was."""

import pytest


def test_one_line_says_what_was_ended_why_and_how_to_keep_it(boot):
    done = boot("", {"KillWait": 30}).run("srun -Q hold leak --gpu 0,3 --workers 5")
    assert (done.code, done.out) == (0, "")
    (line,) = done.err.splitlines()
    assert "6 processes that step 1.0 left behind (GPU 0, 6)" in line
    assert line.endswith("To keep them until the job ends, set GPULEASH=job.")


def test_the_line_comes_before_the_step_ends_even_if_the_leftover_is_still_working(boot):
    done = boot("").run("srun -Q hold leak --works 900")
    assert "gpuleash: 1 process that step 1.0 left behind (GPU 0) will be ended, after up to" in done.err


@pytest.mark.parametrize("mode", ["enforce", "audit"])
def test_a_batch_scripts_leftovers_get_a_line_in_its_output_if_they_will_be_ended(boot, mode):
    cluster = boot(f"Mode={mode} GraceSeconds=2")
    cluster.complete("hold leak --workers 1; hold helper --gpu none")
    line = "gpuleash: 2 processes that the script of job 1 left behind (GPU 0) will be ended with the job"
    assert cluster.read("slurm-1.out").count(line) == (mode == "enforce")


def test_a_clean_step_is_as_it_was(cluster):
    done = cluster.run("srun -Q bash -ec 'ulimit -x unlimited; ls /proc/$$/fd; echo oops >&2; exit 3'")
    assert (done.code, done.out.split()) == (3, ["0", "1", "2"])
    assert "gpuleash" not in done.err and "oops" in done.err
    assert cluster.log() == []


@pytest.mark.parametrize(
    "launch",
    [
        "salloc sh -c 'srun --gpuleash=job hold daemon; {rest}'",
        "salloc --gpuleash=job sh -c 'srun hold daemon; {rest}'",
        "sbatch --gpuleash=job --wrap 'env -i PATH=$PATH srun --jobid=$SLURM_JOB_ID hold daemon; {rest}'",
        "sbatch --wrap 'GPULEASH=job srun hold daemon; {rest}'",
    ],
)
def test_gpuleash_job_keeps_a_steps_daemon_until_the_job_ends(cluster, launch):
    cluster.start(launch.format(rest="srun true; touch ready; await go"))
    cluster.wait_file("ready")
    cluster.ok("gpuleash health", "root")
    assert cluster.untouched("daemon")
    cluster.write("go", "")
    cluster.wait_gone()
    assert not cluster.pinned()


def test_a_mistyped_option_is_refused_with_its_choices(cluster):
    done = cluster.run("srun --gpuleash=jbo true")
    assert done.code != 0
    assert "--gpuleash takes job, step, rank or parent" in done.err
