"""Under `gpuleash run`, a command starts and ends as it would without it."""

import pytest


@pytest.mark.parametrize("code", [0, 3, 127, 255])
def test_the_exit_status_is_passed_on_in_silence(node, code):
    done = node.run(f"gpuleash run -- sh -c 'echo out; exit {code}'")
    assert (done.code, done.out, done.err) == (code, "out", "")


@pytest.mark.parametrize("number", [2, 9, 11, 13, 15, 40])
def test_run_dies_of_the_signal_that_killed_the_command(node, program, number):
    command = f'["gpuleash", "run", "--", "sh", "-c", "kill -{number} $$"]'
    assert node.ok(program(f"print(subprocess.call({command}))")) == str(-number)


def test_as_pid_1_a_death_signal_becomes_the_shells_number_for_it(node):
    done = node.run("unshare -pf --mount-proc gpuleash run -- sh -c 'hold left; kill -TERM $$'", "root")
    assert done.code == 143
    assert "ended 1 process" in done.err


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("no-such-program", 127, "'no-such-program': No such file"),
        ("''", 127, "'': No such file"),
        ("$'bad\\e[2Jname'", 127, r"'bad\x1b[2Jname'"),
        ("./plain", 126, "Permission denied"),
        ("/tmp", 126, "Permission denied"),
        ("./binary", 126, "Exec format error"),
    ],
)
def test_a_command_that_cannot_run_gets_the_shells_status(node, command, code, cause):
    node.write("plain", "echo hello")
    node.write("binary", b"\1\0\2\0", 0o755)
    done = node.run(f"gpuleash run -- {command}")
    assert done.code == code
    assert cause in done.err
    assert len(done.err.splitlines()) == 1


def test_a_script_without_an_interpreter_line_runs(node):
    node.write("script", 'echo "got $1"', 0o755)
    assert node.ok("gpuleash run -- ./script 'a b'") == "got a b"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "needs a command"),
        ("--", "needs a command"),
        ("--grace soon -- true", "'soon' is not a number of seconds"),
        ("--grace=-1 -- true", "'-1' is not a number of seconds"),
        ("--kill-wait nan -- true", "'nan' is not a number of seconds"),
    ],
)
def test_bad_arguments_are_named(node, arguments, cause):
    done = node.run(f"gpuleash run {arguments}")
    assert done.code == 2
    assert cause in done.err


@pytest.mark.parametrize("separator", ["--", ""])
def test_arguments_reach_the_command_byte_for_byte(node, separator):
    arguments = r"printf '%s|' -- --grace '' -h $'\xff \n'"
    assert node.ok(f"gpuleash run {separator} {arguments} | od -c") == node.ok(f"{arguments} | od -c")


def test_stdin_and_other_fds_reach_the_command(node):
    assert node.ok("echo one | gpuleash run -- sh -c 'cat; cat <&7' 7<<<two") == "one\ntwo"


@pytest.mark.parametrize("setup", ["", "trap '' HUP INT USR1;", "ulimit -Sx 4242;", "exec <&-;", "unset LANG;"])
@pytest.mark.parametrize(
    "probe",
    [
        "grep -E '^(Sig(Blk|Ign)|NSpgid|NSsid|Umask)' /proc/self/status",
        "cat /proc/self/limits",
        "ls /proc/self/fd",
        "env",
    ],
)
def test_the_command_inherits_what_it_would_without_run(node, setup, probe):
    node.ok(f"{setup} {probe} >plain; gpuleash run -- {probe} >leashed; true")
    plain, leashed = (
        [line for line in node.read(name).splitlines() if line[:2] != "_="] for name in ("plain", "leashed")
    )
    assert plain
    assert leashed == plain


def test_a_blocked_signal_and_an_ignored_sigchld_are_handed_down(node):
    odd, probe = "env --block-signal=USR2 --ignore-signal=CHLD", "grep -E '^Sig(Blk|Ign)' /proc/self/status"
    assert node.ok(f"{odd} gpuleash run -- {probe}") == node.ok(f"{odd} {probe}")


def test_it_cleans_up_with_no_stdio_at_all(node):
    assert node.run("gpuleash run -- sh -c 'hold left </dev/null >/dev/null 2>&1; exit 5' <&- >&- 2>&-").code == 5
    assert node.signals("left") == ["TERM"]


def test_a_bad_settings_file_does_not_matter(node):
    node.configure("Mode=nonsense")
    node.ok("gpuleash run -- hold left")
    assert not node.pinned()


def test_the_nodes_grace_is_the_default(node):
    node.configure("GraceSeconds=1")
    node.ok("gpuleash run -- hold short --works 9")
    node.ok("gpuleash run --grace 60 -- hold long --writes 4")
    assert not node.exists("short.worked")
    assert node.exists("long.written")


def test_it_says_that_it_cannot_reach_what_srun_starts(cluster):
    done = cluster.run("gpuleash run -- srun -Q true")
    assert done.code == 0 and "`srun gpuleash run -- COMMAND`" in done.err
