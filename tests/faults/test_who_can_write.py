"""The settings are believed only if no ordinary user can really change them."""

import pytest

from lab.files import program_text

LOAD = "from gpuleash.node import settings_file; print(settings_file.load().mode)"
SET_ACL = program_text(__file__, "who_can_write_set_acl.py")
PRELUDE = program_text(__file__, "who_can_write_prelude.sh")
SAFE = {
    "a ConfigMap": "volume .; read_only .",
    "a ConfigMap whose files are 0777": "volume .; chmod 777 ..1/*; read_only .",
    "writable where only root can reach": "mkdir -m 750 /run/pods; volume /run/pods/v; read_only /run/pods/v",
    "Slurm's own": "chown -R slurm:slurm .; chmod -R g+w .",
    "an ACL that lets a user read": 'python -c "$SET_ACL" 4',
}
UNSAFE = {
    "a ConfigMap on a writable mount": "volume .",
    "read-only here, writable elsewhere": "volume '/run/a v'; read_only '/run/a v'",
    "a user's file on a read-only mount": "chown ana gpuleash.conf; read_only .",
    "a uid next to Slurm's": "chown 64031 .",
    "Debian's uid, where it is a person's": "sed -i s/^slurm:/dana:/ /etc/passwd; chown 64030 .",
    "Slurm's group with a user in it": "sed -i 's/^slurm:.*/&ana/' /etc/group; chgrp slurm .; chmod g+w .",
    "by a user's link": "mv *.conf /run; ln -s /run/*.conf /tmp; chown -h ana /tmp/*.conf; ln -s /tmp/*.conf",
    "an ACL that lets a user write": 'python -c "$SET_ACL" 6',
}


def load_after(node, script):
    node.configure("Mode=audit")
    node.ok(f"set -e; {PRELUDE}{script}", "root", SET_ACL=SET_ACL)
    return node.run('python -c "$LOAD"', "root", LOAD=LOAD)


@pytest.mark.parametrize("layout", SAFE)
def test_settings_that_no_user_can_change_are_read(node, layout):
    done = load_after(node, SAFE[layout])
    assert done.out == "audit", done.err
    assert node.run("cd /etc/slurm; echo >>gpuleash.conf || rm -f gpuleash.conf").code != 0


@pytest.mark.parametrize("layout", UNSAFE)
def test_settings_that_a_user_can_change_are_refused(node, layout):
    assert "a user can write to" in load_after(node, UNSAFE[layout]).err
