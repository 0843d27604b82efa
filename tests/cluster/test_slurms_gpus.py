"""What real Slurm says of a node's GPUs, in `slurmd -G` and in `scontrol`, is understood."""

import ast
import re
import shlex

from lab.node import GPUS, MINORS
from lab.waiting import until

CAPS = "mkdir /dev/nvidia-caps; for n in 21 22 30 31; do mknod -m 444 /dev/nvidia-caps/nvidia-cap$n c 1 9; done"
INSTANCE = "Name=gpu MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap{},/dev/nvidia-caps/nvidia-cap{}\n"
CONF = "/etc/slurm/slurm.conf"


def configure(node, gres, gres_conf, more=""):
    node.write(CONF, re.sub(r"Gres=\S+", f"Gres={gres}", node.read(CONF)) + more)
    node.write("/etc/slurm/gres.conf", gres_conf)


def value_of(node, expression):
    code = f"from gpuleash.node import gpu_order, nvml, slurm, slurmconf; site = slurmconf.site('{CONF}', 'node1')"
    script = f"python -c {shlex.quote(f'{code}; print(repr({expression}))')}"
    return ast.literal_eval(node.ok(script, "root"))


def test_slurmd_tells_the_device_of_each_index(boot):
    """Each call of `slurmd -G` reads the files anew, so one cluster serves for all."""
    cluster = boot(leash=False, slurm={"SlurmdDebug": "error"})
    minors = "gpu_order.minors(site, 'node1', lambda: None, True)"

    cluster.ok(CAPS, "root")
    configure(cluster, "gpu:3", INSTANCE.format(21, 22) + INSTANCE.format(30, 31) + "Name=gpu File=/dev/nvidia2\n")
    assert value_of(cluster, minors) == value_of(cluster, "gpu_order.remembered()") == (1, 1, 2)

    configure(cluster, "gpu:2", "Name=gpu File=/dev/nvidia[2-3]\n")
    cluster.write(CONF, cluster.read(CONF).replace("task/none", "task/cgroup"))
    cluster.write("/etc/slurm/cgroup.conf", cluster.read("/etc/slurm/cgroup.conf") + "ConstrainDevices=yes\n")
    assert value_of(cluster, "gpu_order.remembered()") is None
    assert value_of(cluster, minors) == (2, 3)


def test_the_controller_names_all_of_a_jobs_gpus_where_the_prolog_does_not(boot):
    gres_conf = "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=b File=/dev/nvidia[2-3]\nName=shard Count=8\n"
    cluster = boot(
        leash=False,
        slurm={"GresTypes": "gpu,shard"},
        prepare=lambda node: configure(node, "gpu:a:2,gpu:b:2,shard:8", gres_conf),
    )
    both = cluster.allocate(options="--gres=gpu:a:1,gpu:b:2")
    shared = cluster.allocate(options="--gres=shard:1")
    asked = f"site.several_types, [slurm.Controller(site.conf).gpus(job, 'node1') for job in ({both}, {shared})]"
    assert value_of(cluster, f"({asked})") == (True, ["0,2,3", "1"])
    assert cluster.ok(f"srun --jobid={shared} printenv SLURM_STEP_GPUS") == "1"


def test_the_labs_node_is_as_hard_as_a_real_one(node):
    """Or else the other tests could pass on an easier one."""
    node.write(CONF, f"GresTypes=gpu\nNodeName=node1 Gres=gpu:{GPUS}\n")
    node.write("/etc/slurm/gres.conf", f"Name=gpu File=/dev/nvidia[0-{GPUS - 1}]\n")
    node.ok("hold live --gpu 2; hold dead --gpu 2 --workers 1")
    live, dead = node.pid("live"), node.pid("dead")
    node.kill(dead)
    node.wait_dead(dead)

    order = value_of(node, "gpu_order.minors(site, 'node1', lambda: nvml.read_once(60), False)")
    assert order == MINORS and list(order) != sorted(order)
    listed = value_of(node, "{gpu.minor: gpu.blamed for gpu in nvml.read_once(60) if gpu.blamed}")
    assert listed == {2: ((live, 4096), (dead, 4096))}
    opened = node.ok(f"readlink /proc/{live}/fd/*").split()
    assert {f"/dev/nvidia{minor}" for minor in range(8)} <= set(opened)

    def wakes():
        (helper,) = {path.name for path in node.path(f"/proc/{live}/task").iterdir()} - {str(live)}
        return int(node.status(f"{live}/task/{helper}", "voluntary_ctxt_switches"))

    before = wakes()
    until(lambda: wakes() > before + 2, "its thread to poll")
