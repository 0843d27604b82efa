"""`make install` from a copy of the sources that has no tests/, on nodes that have no network."""

import json
import re
import shlex
import sys

import pytest

FILES = "find {} ! -type d | sort"
OWN_PACKAGES = f"DEPS=no PYTHON={sys.executable}"


@pytest.fixture
def make(clone):
    def run(node, arguments, user="root", version="1.0"):
        return node.start(f"umask 077; make -s -C {clone(version)} {arguments}", user).wait(600)

    return run


def succeeds(done):
    assert (done.code, done.err) == (0, "")
    return done.out


def test_under_opt_it_audits_and_then_reaps_and_passes_doctor(admin, make, prebuilt):
    said = succeeds(make(admin.cluster, f"install PREFIX=/opt/gpuleash MODE=audit {OWN_PACKAGES} ARGS={prebuilt}"))
    assert said.startswith("Mode is audit")
    admin.add_lines(said)
    assert not admin.leak_is_ended("audited") and admin.cluster.log("leak")
    admin.ok("sed -i s/Mode=audit/Mode=enforce/ /opt/gpuleash/etc/gpuleash.conf")
    assert admin.leak_is_ended("a")
    admin.ok("/opt/gpuleash/bin/gpuleash doctor")
    assert [name for name in admin.added_files() if not name.startswith("/opt/gpuleash")] == []


def test_a_user_stages_under_destdir_what_works_once_root_has_copied_it(admin, make, wheels, workshop):
    cluster, stage = admin.cluster, admin.cluster.home / "a stage"
    quoted = shlex.quote(str(stage))
    said = succeeds(make(cluster, f"install DESTDIR={quoted} PREFIX=/usr WHEELS={wheels}", "ana"))
    assert re.search(r"(?s)will ENFORCE.* sudo /usr/bin/gpuleash install --prefix /usr --mode audit.*Prolog=", said)
    assert admin.added_files() == [] and cluster.ok(f"ls -A {quoted}") == "usr"
    assert cluster.run(f"grep -rlF -e {quoted} -e {workshop} {quoted}").out == ""
    assert set(cluster.ok(f"find {quoted} -printf '%y%m\\n'").split()) == {"d755", "f644", "f755"}

    admin.ok(f"cp -r {quoted}/usr /")
    admin.add_lines(said)
    assert admin.leak_is_ended("a")
    assert json.loads(cluster.read("/usr/share/gpuleash/manifest.json"))["dependencies"] == ["/usr/lib/gpuleash/python"]
    assert cluster.log("verdict")[0]["command"]  # That takes psutil.
    admin.ok("gpuleash doctor")


def test_with_no_network_it_says_what_it_needs_and_leaves_nothing(node, make):
    """This node's Python has no pip either, so the venv has to bring its own."""
    node.ok("mount -t tmpfs lab /usr/lib/python3/dist-packages", "root")
    done = make(node, "install PREFIX=/run/p PIP_INDEX_URL=http://localhost:9 PIP_CONFIG_FILE=/dev/null")
    assert done.code != 0 and "needs the network" in done.out and "WHEELS=DIR" in done.out and "hatchling" in done.err
    assert not node.exists("/run/p")


@pytest.mark.parametrize(
    ("arguments", "user", "cause"),
    [
        ("PREFIX='/run/p q'", "root", "white space"),
        ("PREFIX=/run/p", "ana", "Run it as root"),
        ("PREFIX=/run/p ARGS='--slurm-include /nowhere'", "root", "/nowhere has no slurm/spank.h"),
    ],
)
def test_one_that_cannot_work_says_why_and_leaves_nothing(node, make, arguments, user, cause):
    done = make(node, f"install {OWN_PACKAGES} {arguments}", user)
    assert done.code != 0 and cause in done.err and "Traceback" not in done.err
    assert node.ok("find /run -maxdepth 1 -name 'p*'") == ""


def test_a_link_to_a_venvs_command_is_replaced_and_a_failed_upgrade_keeps_the_new_one(node, make, prebuilt):
    node.ok("mkdir -p /run/p/bin; echo theirs >/run/theirs; ln -s /run/theirs /run/p/bin/gpuleash", "root")
    succeeds(make(node, "uninstall PREFIX=/run/p"))
    assert node.ok("cat /run/p/bin/gpuleash") == "theirs"
    succeeds(make(node, f"install PREFIX=/run/p {OWN_PACKAGES} ARGS={prebuilt}"))
    assert node.read("/run/theirs") == "theirs\n"
    before = node.ok(FILES.format("/run/p"))
    assert make(node, f"install PREFIX=/run/p {OWN_PACKAGES} CC=/none/cc", version="1.1").code != 0
    assert (node.ok("/run/p/bin/gpuleash --version"), node.ok(FILES.format("/run/p"))) == ("gpuleash 1.0", before)


def test_each_prefix_has_its_own_command_which_uninstalls_only_that_prefix(admin, make, prebuilt):
    cluster = admin.cluster
    admin.add_lines(succeeds(make(cluster, f"install {OWN_PACKAGES} ARGS={prebuilt}")))
    before = admin.added_files()
    succeeds(make(cluster, f"install PREFIX=/opt/trial {OWN_PACKAGES} ARGS={prebuilt}", version="1.1"))
    assert admin.ok("gpuleash --version; /opt/trial/bin/gpuleash --version") == "gpuleash 1.0\ngpuleash 1.1"
    assert "Removed gpuleash from /opt/trial" in admin.ok("/opt/trial/bin/gpuleash uninstall")
    succeeds(make(cluster, "uninstall PREFIX=/opt/trial"))
    assert admin.added_files() == before
    assert admin.leak_is_ended("a")
