"""The ways into Slurm's settings that docs/install.md gives, with the page's own text."""

import re

import pytest

from lab.cluster import slurm_release
from lab.product import CHECKOUT
from lab.waiting import until

BLOCKS = re.findall(r"```\w+\n(.*?)```", (CHECKOUT / "docs/install.md").read_text(), re.DOTALL)
# The site's own work: it notes whether GPU 0 is free.
SITE = "/usr/bin/flock -xn /dev/nvidia0 /bin/echo $SLURM_SCRIPT_CONTEXT >>/run/site || true\n"


def block(having, prefix):
    (found,) = (text for text in BLOCKS if having in text)
    return found.replace("/usr/local", str(prefix)).replace("sudo ", "")


def with_own_scripts(boot, prefix):
    def prepare(node):
        for name in ("prolog", "epilog"):
            call = block(f"[ -x /usr/local/libexec/gpuleash/{name} ]", prefix)
            node.write(f"/etc/slurm/{name}", f"#!/bin/sh\n{call}{SITE}", 0o755)

    return boot(slurm={"Prolog": "/etc/slurm/prolog", "Epilog": "/etc/slurm/epilog"}, prepare=prepare)


def with_globs(boot, prefix):
    def prepare(node):
        for name in ("prolog", "epilog"):
            node.write(f"/etc/slurm/{name}.d/site", f"#!/bin/sh\n{SITE}", 0o755)
        node.ok(block("ln -s", prefix), "root")

    return boot(slurm={"Prolog": "/etc/slurm/prolog.d/*", "Epilog": "/etc/slurm/epilog.d/*"}, prepare=prepare)


def with_repeated_lines(boot, prefix):
    if slurm_release() < (24, 5):
        pytest.skip("slurm.conf takes several Prolog lines from Slurm 24.05")
    lines = "Prolog=/etc/slurm/site\nEpilog=/etc/slurm/site"
    return boot(lines=lines, prepare=lambda node: node.write("/etc/slurm/site", f"#!/bin/sh\n{SITE}", 0o755))


@pytest.mark.parametrize("wire", [with_own_scripts, with_globs, with_repeated_lines])
def test_the_sites_scripts_still_run_and_find_the_gpu_free(boot, product, wire):
    cluster = wire(boot, product.prefix)
    cluster.wait_gone(cluster.submit("hold a"))
    assert [event["moment"] for event in cluster.log("leak")] == ["epilog"]
    assert cluster.read("/run/site").split() == ["prolog_slurmd", "epilog_slurmd"]


def test_the_sites_scripts_work_on_a_node_that_lacks_gpuleash(boot):
    cluster = with_own_scripts(boot, "/nowhere")
    cluster.run_empty_job()
    assert (cluster.reason(), cluster.read("/run/site").split()) == ("none", ["prolog_slurmd", "epilog_slurmd"])


def test_the_sites_prolog_passes_on_the_refusal_of_a_job(boot):
    cluster = with_own_scripts(boot, "/run/stand-in")
    cluster.write("/run/stand-in/libexec/gpuleash/prolog", "#!/bin/sh\nexit 3\n", 0o755)
    cluster.submit("touch ran")
    until(lambda: cluster.reason() == "Prolog error", "Slurm to see the Prolog fail")
    assert not cluster.exists("ran")


def test_a_configless_node_gets_the_hooks_and_the_shim_from_the_controller(boot):
    slurmd = "[ $(uname -n) = node1 ] || { rm /etc/slurm/{slurm,plugstack,gres}.conf; set -- --conf-server node1; }"
    cluster = boot(slurm={"SlurmctldParameters": "enable_configless"}, nodes=2, slurmd=f'{slurmd}; slurmd "$@"')
    configless = cluster.nodes[1]
    configless.ok("srun -w node2 --gpuleash=step hold a")
    cluster.wait_gone(cluster.submit("hold b", options="-w node2"))
    assert not configless.exists("/etc/slurm/slurm.conf")
    assert [event["moment"] for event in configless.log("leak")] == ["after-step", "epilog"]
    configless.ok("gpuleash doctor", "root")


def test_a_login_node_without_the_shim_rejects_the_option_and_passes_the_variable_on(boot):
    cluster = boot(nodes=2)
    login = cluster.nodes[1]
    login.write("/etc/slurm/plugstack.conf", "include /nowhere/plugstack.conf\n")
    assert "--gpuleash=job" in login.run("srun -w node1 --gpuleash=job true").err
    login.ok("GPULEASH=job srun -w node1 hold a")
    cluster.wait_gone()
    assert [event["moment"] for event in cluster.log("leak")] == ["epilog"]
