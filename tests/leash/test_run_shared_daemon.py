"""Two runs of one user share a daemon that the first started, as the trials of a search do."""

from cluster.scenes import act
from lab.waiting import until

SERVER = act("server", "detach(); gpu(); listen('socket'); ready(); idle()")
CLIENT = act("client", "until('server.pid'); call('socket'); ready(); until('end')")


def test_it_stays_while_another_run_is_connected_and_then_goes(node):
    second = node.start(f"gpuleash run -- {CLIENT}")
    first = node.run('gpuleash run --grace 0 -- bash -c "$SERVER; await client.pid" 2>&1 | cat', SERVER=SERVER)
    assert first.code == 0 and "for as long as another run is connected" in first.out
    node.ok("gpuleash run -- true")
    assert node.untouched("server")
    node.write("end", "")
    assert second.wait().code == 0
    node.wait_free(0)
    until(lambda: node.run("pgrep keeper").code == 1, "the keepers to end")


def test_a_client_that_is_no_run_keeps_nothing(node):
    node.start(CLIENT)
    node.ok('gpuleash run --grace 0 -- bash -c "$SERVER; await client.pid"', SERVER=SERVER)
    assert not node.pinned()


def test_a_program_under_run_can_still_end_a_server_that_it_launched_and_uses(node, program):
    user = f"""
        import socket
        with leash.launch(["bash", "-c", {SERVER + "; await called"!r}], grace=0) as job:
            await_file("server.pid")
            client = socket.socket(socket.AF_UNIX)
            client.connect("socket")
            open("called", "w").close()
            job.wait()
        print(job.gpu_free)
    """
    assert node.ok(f"gpuleash run -- {program(user)}") == "True"


def test_in_a_log_it_says_what_it_is_waiting_for(node):
    monitor = act("monitor", "detach(); ready(); write(unless='end')")
    running = node.start(f"gpuleash run -- {monitor}")
    until(lambda: "waiting for" in running.err, "the line")
    assert f"pid {node.pid('monitor')} (act)" in running.err and "Ctrl-C" not in running.err
    node.write("end", "")
    assert running.wait().code == 0
