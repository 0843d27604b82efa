"""`gpuleash gpu-check`, as an ordinary user on a node with no Slurm, against doubles of libcuda and NVML."""

import ctypes.util
import re
from pathlib import Path

import pytest

from lab.nvml import add_library, add_nvml, make_uvm_mappable, steer
from lab.waiting import until

CHECK = "gpuleash gpu-check"


@pytest.fixture
def machine(node):
    add_nvml(node)
    add_library(node, Path(__file__).with_name("cuda_double.c"), "libcuda.so.1")
    node.ok("mkdir -p -m 777 /run/nvml", "root")
    return node


def processes(node):
    return [pid for pid in node.run("pgrep -u ana -f gpu-check", "root").out.split() if node.alive(pid)]


def check(node, options="", **env):
    """Whatever the outcome, it has to leave nothing behind."""
    done = node.run(f"{CHECK} {options}", **env)
    assert not processes(node)
    assert "Traceback" not in done.err
    return done


def section(done, topic):
    return " ".join(re.search(rf"^{topic}(.*(\n .*)*)", done.out, re.MULTILINE)[1].split())


def verdict(done):
    return done.code, done.out.splitlines()[-1].partition(":")[0]


def test_a_leak_is_shown_found_ended_and_confirmed(machine):
    done = check(machine)
    assert verdict(done) == (0, "passed"), done.out
    rank, *workers = re.search(r"pid (\d+), .* pids (\d+), (\d+), (\d+)", section(done, "Leak")).groups()
    assert section(done, "Before") == "8 MiB in use NVML lists nobody"
    assert section(done, "Rank alive") == f"1332 MiB in use NVML lists pid {rank} (the rank, running) for 1324 MiB"
    assert section(done, "Rank killed") == f"1332 MiB in use NVML lists pid {rank} (the rank, dead) for 1324 MiB"
    found = " ".join(f"pid {pid} holding nvidia-uvm, nvidia0, nvidiactl" for pid in workers)
    assert section(done, "gpuleash finds") == found
    assert section(done, "Released").endswith("after SIGTERM 8 MiB in use NVML lists nobody")
    # A sweep gives NVML only a moment to start.
    slow = "GPU memory is unknown: NVML did not answer in time"
    assert section(done, "The log would say") in ("1324 MiB reclaimed, released", slow)
    assert re.fullmatch(r"works .* 1324 MiB came back .* its 3 workers lived on", section(done, "Closing in forks"))
    assert not machine.pinned()


@pytest.mark.parametrize("knobs", [{"numa0": 1, "stuck0": 30000}, {"memory_error0": 3}], ids=["GB200", "integrated"])
def test_where_the_memory_is_the_systems_the_list_of_pids_decides(machine, knobs):
    steer(machine, **knobs)
    done = check(machine)
    assert verdict(done) == (0, "passed"), done.out
    assert section(done, "Closing in forks").startswith("works with this driver: NVML's list was clear")


def test_a_driver_that_lists_nobody_for_the_leak_fails(machine):
    steer(machine, forgets_the_dead=1)
    done = check(machine)
    assert verdict(done) == (1, "failed") and "no job would wait" in done.out


def test_what_a_forked_child_inherits_is_shown(machine):
    done = check(machine)
    assert section(done, "Worker's fds") == (
        "/dev/nvidia-uvm x1 (kept over exec) /dev/nvidia0 x2 (close-on-exec) /dev/nvidiactl x1 (close-on-exec)"
    )
    assert section(done, "Rank's maps").count("/dev/nvidia0") == 2 and " dc" in section(done, "Rank's maps")
    assert section(done, "Worker's maps").count("/dev/nvidia0") == 1 and " dc" not in section(done, "Worker's maps")
    assert "CUDA 12.4" in section(done, "Versions")


@pytest.mark.parametrize(
    ("env", "why"), [({"MAPS_MEMORY": 1}, "1324 MiB are still in use"), ({"NO_UVM": 1}, "still has /dev/nvidia0")]
)
def test_a_driver_whose_forks_cannot_give_up_the_memory_is_named_and_still_passes(machine, env, why):
    done = check(machine, "--timeout 5", **env)
    assert section(done, "Closing in forks").startswith("DOES NOT WORK") and why in section(done, "Closing in forks")
    assert verdict(done) == (0, "passed")
    assert not machine.pinned()


def missing_signs(done):
    return re.findall(r"^.{18}NO  (.*)", done.out, re.MULTILINE)


@pytest.mark.parametrize("sign", ["thread", "mapping"])
def test_rank_is_safe_with_either_sign_of_a_context(machine, sign):
    make_uvm_mappable(machine)
    done = check(machine, SIGNS=sign)
    assert verdict(done) == (0, "passed"), done.out
    assert section(done, "Signs for rank").split().count("yes") == 6 and not missing_signs(done)
    assert section(done, "ReapAt=rank") == "safe with this driver"


@pytest.mark.parametrize(
    ("knobs", "env", "outcome", "missing"),
    [
        ({}, {"SIGNS": "none"}, "NOT SAFE", "a process with a context shows it"),
        ({"opens_uvm": 1}, {}, "NOT SAFE", "NVML alone opens no nvidia-uvm"),
        ({}, {"SIGNS": "inherited-mapping"}, "would end nothing", "a worker shows no context"),
        ({}, {"BLAME_FORKS": 1}, "would end nothing", "NVML lists no worker"),
    ],
)
def test_a_sign_that_the_driver_does_not_show_is_named_with_what_it_means_for_rank(
    machine, knobs, env, outcome, missing
):
    make_uvm_mappable(machine)
    steer(machine, **knobs)
    done = check(machine, **env)
    assert [sign.partition(",")[0] for sign in missing_signs(done)] == [missing]
    assert outcome in section(done, "ReapAt=rank") and missing in section(done, "ReapAt=rank")
    assert verdict(done)[1] != "failed"  # The other moments need none of these signs.


def test_a_driver_with_no_uvm_is_not_called_fit_for_rank(machine):
    done = check(machine, NO_UVM=1)
    assert "a worker keeps a nvidia-uvm fd" in missing_signs(done)
    assert section(done, "ReapAt=rank") != "safe with this driver"


def test_rank_is_not_plainly_called_safe_if_nvmls_signs_could_not_be_checked(machine):
    steer(machine, error=18)
    assert section(check(machine), "ReapAt=rank") != "safe with this driver"


def test_the_gpu_is_matched_by_uuid_and_sizes_have_64_bits(machine):
    done = check(machine, "--device 1 --mib 60000")
    assert verdict(done) == (0, "passed")
    assert section(done, "NVML").startswith("/dev/nvidia3,")
    assert section(done, "Rank killed").startswith("60308 MiB")


def test_other_holders_are_left_alone(machine):
    machine.ok("hold mine --gpu 1,nvidiactl")
    assert verdict(check(machine)) == (0, "passed")
    assert machine.untouched("mine")


def test_memory_that_was_in_use_before_does_not_count(machine):
    steer(machine, stuck0=9000)
    assert verdict(check(machine)) == (0, "passed")


def test_a_slow_release_is_waited_for(machine):
    done = check(machine, KNOB="slow0=6")
    assert verdict(done) == (0, "passed")
    assert " 8 MiB in use" in section(done, "Released")


def test_mig_instances_are_summed(machine):
    steer(machine, mig0=1)
    done = check(machine)
    assert verdict(done) == (0, "passed")
    assert "MIG" in section(done, "NVML")


def test_a_driver_that_cannot_tell_of_mps_is_checked(machine):
    assert verdict(check(machine, cuDeviceGetAttribute=1)) == (0, "passed")


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a libcuda")
def test_without_a_driver_it_skips(node):
    done = check(node)
    assert verdict(done) == (0, "skipped")
    assert "libcuda.so.1" in done.out


@pytest.mark.parametrize(
    ("env", "why"), [({"cuInit": 100}, "finds no GPU"), ({"cuInit": 34}, "stub"), ({"MPS": 1}, "MPS server")]
)
def test_without_a_gpu_of_its_own_it_skips_and_says_why(machine, env, why):
    done = check(machine, **env)
    assert verdict(done) == (0, "skipped")
    assert why in done.out


@pytest.mark.parametrize(
    ("options", "env", "why"),
    [
        ("", {"cuInit": 803}, "different versions"),
        ("", {"cuDevicePrimaryCtxRetain": 46}, "busy or reserved"),
        ("--mib 90000", {}, "CUDA_ERROR_OUT_OF_MEMORY (2). Ask for less with --mib"),
        ("", {"cuMemsetD8_v2": -2}, "it crashed"),
        ("--timeout 3", {"cuCtxSynchronize": -1}, "did not answer in 3 s"),
        ("", {"FORK": "closes"}, "only 0 of the 3 workers"),
        ("--timeout 5", {"KNOB": "stuck0=2000"}, "2000 MiB are still in use"),
    ],
)
def test_a_failure_names_its_cause(machine, options, env, why):
    done = check(machine, options, **env)
    assert verdict(done) == (1, "failed")
    assert why in done.out.splitlines()[-1]
    machine.wait_free()


@pytest.mark.parametrize(
    ("knobs", "env", "why"),
    [
        ({"numa0": 1, "list_error0": 3}, {}, "NVML has no list of its processes"),
        ({"numa0": 1}, {"FORK": "frees"}, "NVML listed no dead pid"),
        ({"error": 18}, {}, "different versions"),
        ({"error0": 15}, {}, "fallen off the bus"),
        ({}, {"KNOB": "hang_when_free=1"}, "did not answer"),
        ({}, {"FORK": "frees"}, "only 0 MiB stayed in use"),
    ],
)
def test_without_a_figure_for_the_leak_and_its_release_it_does_not_pass(machine, knobs, env, why):
    steer(machine, **knobs)
    done = check(machine, "--timeout 5", **env)
    assert verdict(done) == (1, "not proven")
    assert why in done.out.splitlines()[-1]
    assert not machine.pinned()


def interrupt(machine, name, reached, **env):
    """Signals its process group, as a terminal does."""
    running = machine.start(f"echo $$ >check.pid; exec {CHECK}", **env)
    until(lambda: reached(running), "the check to get that far")
    machine.ok(f"kill -{name} -- -{machine.pid('check')}")
    return running.wait()


@pytest.mark.parametrize(("name", "code"), [("INT", 130), ("TERM", 143), ("HUP", 129)])
def test_an_interrupt_ends_the_workers_before_the_command_returns(machine, name, code):
    done = interrupt(machine, name, lambda running: "Worker's maps" in running.out, STALL=1)
    assert (done.code, done.err) == (code, "")
    assert not machine.pinned() and not processes(machine)


def test_ctrl_c_works_while_cuda_hangs(machine):
    done = interrupt(machine, "INT", lambda _: machine.exists("hanging"), cuCtxSynchronize=-1)
    assert (done.code, done.err) == (130, "")
    machine.wait_free()


def test_the_workers_leave_when_the_check_is_killed(machine):
    interrupt(machine, "KILL", lambda running: "Worker's maps" in running.out, STALL=1)
    machine.wait_free()


@pytest.mark.parametrize(
    ("options", "why"),
    [("--device 4", "no device 4. It sees 4"), ("--mib 1G", "'1G' is not a whole number"), ("--timeout 0", "1 to 60")],
)
def test_bad_arguments_are_named(machine, options, why):
    done = check(machine, options)
    assert done.code == 2
    assert why in done.err
