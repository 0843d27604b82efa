import json
import re

import pytest

from lab.product import CHECKOUT

INCLUDE = "include /usr/share/gpuleash/plugstack.conf\n"
# The lab's node has no sudo, and is root already.
INVENTORY = (
    "[gpu_nodes]\nnode1 ansible_connection=local ansible_python_interpreter=/usr/bin/python3 ansible_become=no\n"
)


@pytest.fixture
def play(admin, package):
    """Runs the playbook on the node. Returns its output."""
    admin.cluster.write("inventory", INVENTORY)

    def run(options="", version="1.0", **variables):
        variables = json.dumps({"gpuleash_package": str(package("deb", version)), **variables})
        command = f'ansible-playbook -i inventory {options} -e "$VARIABLES" {CHECKOUT}/packaging/ansible/gpuleash.yml'
        return admin.cluster.start(command, "root", VARIABLES=variables, ANSIBLE_PIPELINING="1").wait(600).out

    return run


def changed(output):
    recap = re.search(r"changed=(\d+) +unreachable=0 +failed=0", output)
    assert recap, output
    return int(recap[1])


def test_a_rollout_from_audit_to_removal_changes_nothing_when_repeated(admin, play):
    cluster = admin.cluster
    cluster.write("/etc/slurm/plugstack.conf", "# The site's own.\n")
    assert changed(play("--check")) > 0
    assert admin.added_files() == []

    assert changed(play()) > 0
    assert changed(play()) == 0
    assert cluster.read("/etc/slurm/plugstack.conf") == f"{INCLUDE}# The site's own.\n"
    assert admin.ok("systemctl is-enabled gpuleash-health.timer") == "enabled"
    admin.ok(r"printf '%s=/usr/libexec/gpuleash/%s\n' Prolog prolog Epilog epilog >>/etc/slurm/slurm.conf")
    admin.reconfigure()
    assert not admin.leak_is_ended("audited")
    assert cluster.untouched("audited")
    assert {event["outcome"] for event in cluster.log("leak")} == {"would-end"}

    settings = {"ExemptUsers": ["ben", 6003], "GraceSeconds": 5}
    assert changed(play(version="1.1", gpuleash_mode="enforce", gpuleash_settings=settings, gpuleash_doctor=True)) == 3
    assert admin.ok("gpuleash --version") == "gpuleash 1.1"
    assert admin.leak_is_ended("enforced")
    cluster.ok("srun hold exempt", "cleo")
    cluster.wait_gone()
    assert cluster.untouched("exempt")

    assert changed(play(gpuleash_state="absent")) > 0
    assert changed(play(gpuleash_state="absent")) == 0
    assert cluster.read("/etc/slurm/plugstack.conf") == "# The site's own.\n"
    assert admin.slurm_works()


def test_a_line_below_pyxis_is_moved_above_it(admin, play):
    site = "# The site's own.\noptional /usr/local/lib/slurm/spank_pyxis.so\n"
    admin.cluster.write("/etc/slurm/plugstack.conf", f"{site}{INCLUDE}optional last.so\n")
    assert changed(play()) > 0
    assert admin.cluster.read("/etc/slurm/plugstack.conf") == f"{INCLUDE}{site}optional last.so\n"


@pytest.mark.parametrize(("drain", "word"), [(False, "no"), (True, "yes")])
def test_yamls_booleans_and_whole_lines_are_written_as_the_settings_take_them(node, drain, word):
    line = "PartitionName=debug Mode=warn"
    variables = json.dumps({"gpuleash_mode": False, "gpuleash_settings": {"Drain": drain}, "gpuleash_lines": [line]})
    template = CHECKOUT / "packaging/ansible/roles/gpuleash/templates/gpuleash.conf.j2"
    node.write("inventory", INVENTORY)
    node.ok(f'ansible all -i inventory -m template -a "src={template} dest=$PWD/made" -e "$V"', "root", V=variables)
    assert node.read("made").splitlines()[1:] == ["Mode=off", f"Drain={word}", line]


def test_bad_settings_fail_the_play_and_never_reach_the_node(admin, play):
    assert changed(play(gpuleash_mode=False, gpuleash_plugstack="", gpuleash_timer=False)) > 0  # YAML's `off`.
    before = admin.cluster.read("/etc/slurm/gpuleash.conf")
    assert "Mode=off" in before
    assert not admin.cluster.exists("/etc/slurm/plugstack.conf")
    assert admin.run("systemctl is-enabled gpuleash-health.timer").out == "disabled"
    output = play(gpuleash_settings={"GraceSecond": 5})
    assert "failed=1" in output
    assert "Did you mean GraceSeconds?" in output
    assert admin.cluster.read("/etc/slurm/gpuleash.conf") == before
