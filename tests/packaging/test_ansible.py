import json
import re

import pytest

from lab.product import CHECKOUT

INCLUDE = "include /usr/share/gpuleash/plugstack.conf\n"
# The lab's node has no sudo, and is root already.
INVENTORY = (
    "[gpu_nodes]\nnode1 ansible_connection=local ansible_python_interpreter=/usr/bin/python3 ansible_become=no\n"
)
# By default Ansible looks for a task's result every millisecond, and compresses each module.
QUICKER = "[defaults]\npipelining=yes\ninternal_poll_interval=0.05\nmodule_compression=ZIP_STORED\n"


@pytest.fixture
def play(admin, package):
    """Runs the playbook on the node. Returns its output."""
    admin.cluster.write("inventory", INVENTORY)
    admin.cluster.write("quicker.cfg", QUICKER)

    def run(options="", version="1.0", **variables):
        variables = json.dumps({"gpuleash_package": str(package("deb", version)), **variables})
        command = f'ansible-playbook -i inventory {options} -e "$VARIABLES" {CHECKOUT}/packaging/ansible/gpuleash.yml'
        return admin.cluster.start(command, "root", VARIABLES=variables, ANSIBLE_CONFIG="quicker.cfg").wait(600).out

    return run


def changed(output):
    recap = re.search(r"changed=(\d+) +unreachable=0 +failed=0", output)
    assert recap, output
    return int(recap[1])


def test_a_rollout_from_audit_to_removal_changes_nothing_when_repeated(admin, play):
    cluster, stack = admin.cluster, "/etc/slurm/plugstack.conf"
    cluster.write(stack, "# The site's own.\n")
    assert changed(play("--check")) > 0
    assert admin.added_files() == []

    assert changed(play()) > 0
    assert changed(play()) == 0
    assert cluster.read(stack) == f"{INCLUDE}# The site's own.\n"
    assert admin.ok("systemctl is-enabled gpuleash-health.timer") == "enabled"
    admin.ok(r"printf '%s=/usr/libexec/gpuleash/%s\n' Prolog prolog Epilog epilog >>/etc/slurm/slurm.conf")
    admin.reconfigure()
    assert not admin.leak_is_ended("audited")
    assert cluster.untouched("audited")
    assert {event["outcome"] for event in cluster.log("leak")} == {"would-end"}

    site = "# The site's own.\noptional /usr/local/lib/slurm/spank_pyxis.so\n"
    cluster.write(stack, f"{site}{INCLUDE}optional last.so\n")
    settings = {"ExemptUsers": ["ben", 6003], "GraceSeconds": 5}
    assert changed(play(version="1.1", gpuleash_mode="enforce", gpuleash_settings=settings, gpuleash_doctor=True)) == 4
    assert admin.ok("gpuleash --version") == "gpuleash 1.1"
    assert cluster.read(stack) == f"{INCLUDE}{site}optional last.so\n"
    assert admin.leak_is_ended("enforced")
    cluster.ok("srun hold exempt", "cleo")
    cluster.wait_gone()
    assert cluster.untouched("exempt")

    assert changed(play(gpuleash_state="absent")) > 0
    assert changed(play(gpuleash_state="absent")) == 0
    assert cluster.read(stack) == f"{site}optional last.so\n"
    assert admin.slurm_works()


def test_yamls_booleans_and_whole_lines_are_written_as_the_settings_take_them(node):
    line, settings = "PartitionName=debug Mode=warn", {"Drain": False, "drain": True}
    variables = json.dumps({"gpuleash_mode": False, "gpuleash_settings": settings, "gpuleash_lines": [line]})
    template = CHECKOUT / "packaging/ansible/roles/gpuleash/templates/gpuleash.conf.j2"
    node.write("inventory", INVENTORY)
    node.ok(f'ansible all -i inventory -m template -a "src={template} dest=$PWD/made" -e "$V"', "root", V=variables)
    assert node.read("made").splitlines()[1:] == ["Mode=off", "Drain=no", "drain=yes", line]


def test_bad_settings_fail_the_play_and_leave_a_new_node_in_audit_mode(admin, play):
    output = play(gpuleash_mode="enforce", gpuleash_settings={"GraceSecond": 5})
    assert "failed=1" in output and "Did you mean GraceSeconds?" in output
    assert "with no settings file gpuleash enforces" in output.partition("Install the .deb")[0]
    assert admin.cluster.read("/etc/slurm/gpuleash.conf") == "Mode=audit\n"

    assert changed(play(gpuleash_mode=False, gpuleash_plugstack="", gpuleash_timer=False)) == 1  # YAML's `off`.
    assert "Mode=off" in admin.cluster.read("/etc/slurm/gpuleash.conf")
    assert not admin.cluster.exists("/etc/slurm/plugstack.conf")
    assert admin.run("systemctl is-enabled gpuleash-health.timer").out == "disabled"
