"""From Slurm's indexes to devices, over a made-up /dev, /proc/driver and `slurmd -G`."""

import os
import subprocess
import sys

import pytest

from gpuleash.node import gpu_discovery, gpu_order, proc, records, slurm, slurmconf
from gpuleash.node.nvml import Gpu
from lab.product import CHECKOUT

FILES = "Name=gpu File=/dev/nvidia[0-3]"
CONFINED = {"slurm": "TaskPlugin=task/affinity,task/cgroup", "cgroup": "ConstrainDevices = Yes"}
BUS = [2, 3, 0, 1]
NOT_INSTALLED, SILENT = [], None


def instance(parent, cap):
    return f"/dev/nvidia{parent},/dev/nvidia-caps/nvidia-cap{cap},/dev/nvidia-caps/nvidia-cap{cap + 1}"


def listing(*files, count=1, flags="HAS_FILE"):
    line = "slurmd: Gres Name={} Type=a100 Count={} Index=9 ID=7696487 File={} Cores=0-7 Links=(null) Flags={}\n"
    return "".join(line.format(name, count, file, flags) for name in ("shard", "gpu") for file in files)


def whole(*minors, **options):
    return listing(*(f"/dev/nvidia{minor}" for minor in minors), **options)


def found(*minors, **fields):
    return [Gpu(minor, name="A100", **fields) for minor in minors]


class Machine:
    def __init__(self, root):
        self.root, self.nvml, self.nvml_calls = root, NOT_INSTALLED, 0

    def build(
        self,
        gres=FILES,
        slurm="",
        cgroup="",
        dev=range(4),
        driver=None,
        nvml=NOT_INSTALLED,
        slurmd=None,
        release="22.05.8",
    ):
        """`driver` has a minor, or the whole text of `information`, for each address. No `slurmd` fails."""
        self.nvml = nvml
        self.write("slurm.conf", f"GresTypes=gpu\nSlurmdPidFile={self.root}/%n.pid\n{slurm}")
        self.write("gres.conf", gres)
        self.write("cgroup.conf", cgroup)
        for name in (*dev, "ctl", "-uvm"):
            self.write(f"dev/nvidia{name}", "")
        for number, gpu in enumerate(driver or ()):
            text = gpu if isinstance(gpu, str) else f"Model: \t\t A100\nDevice Minor: \t {gpu}\nGPU Excluded:\t No"
            self.write(f"driver/0000:{9 + number:02x}:00.0/information", text)
        prints = "exit 1" if slurmd is None else f"cat >&2 <<'END'\n{slurmd}\nEND"
        version = f'[ "$1" != -V ] || exec echo slurm-wlm {release}'
        notes = (
            f'echo >>{self.root}/slurmd.ran; cd "${{4%/*}}"; cat "$4" gres.conf cgroup.conf >{self.root}/slurmd.read'
        )
        self.write("sbin/slurmd", f"#!/bin/sh\n{version}\n{notes}\n{prints}").chmod(0o755)
        return self

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
        return path

    def ask_nvml(self):
        self.nvml_calls += 1
        return self.nvml

    def site(self, node="n1"):
        return slurmconf.site(str(self.root / "slurm.conf"), node)

    def minors(self, node="n1", writes=True):
        return gpu_order.minors(self.site(node), node, self.ask_nvml, writes)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "ROOT", str(tmp_path / "run"))
    monkeypatch.setattr(gpu_order, "DEV", str(tmp_path / "dev"))
    monkeypatch.setattr(gpu_discovery, "DEV", str(tmp_path / "dev"))
    monkeypatch.setattr(gpu_discovery, "DRIVER_GPUS", str(tmp_path / "driver"))
    monkeypatch.setattr(gpu_discovery, "_find_slurmd", lambda: str(tmp_path / "sbin/slurmd"))
    return Machine(tmp_path)


def gives(minors, **node):
    return node, minors


AUTO = "AutoDetect=nvml"
T4, EXCLUDED = "Model: T4\nDevice Minor: 3", "Model: Unknown\nDevice Minor: 1\nGPU Excluded: Yes"
MIG = listing(instance(1, 21), instance(1, 30), "/dev/nvidia0")
NODES = {
    "no driver": gives((0, 1, 2, 3)),
    "no driver, and files out of order": gives(
        (1, 0), gres="Name=gpu File=/dev/nvidia[1,0]", slurmd=listing("/dev/nvidia[1,0]", count=2)
    ),
    "File= yields to the driver's order": gives((2, 3, 0, 1), driver=BUS),
    "File= yields to NVML's order": gives((2, 3, 0, 1), nvml=found(*BUS)),
    "File= for some of the GPUs": gives((2,), gres="Name=gpu File=/dev/nvidia1", driver=BUS),
    "another node's line": gives((2, 3, 0, 1), gres=f"NodeName=n[2-9] {AUTO}\nNodeName=n[0-1] {FILES}", driver=BUS),
    "AutoDetect, but not here": gives((0, 1, 2, 3), gres=f"NodeName=n1 AutoDetect=off {FILES}\n{AUTO}"),
    "shards": gives((2, 3, 0, 1), gres=f"{FILES}\nName=shard Count=8 File=/dev/nvidia[2-3]", driver=BUS),
    "a pod": gives(
        (6, 7, 4, 5), gres="Name=gpu File=/dev/nvidia[4-7]", dev=range(4, 8), driver=[0, 1, 6, 7, 2, 3, 4, 5]
    ),
    "an excluded GPU": gives((2, 0, 3), driver=[2, EXCLUDED, 0, 3]),
    "two models": gives(None, driver=[0, 1, 2, T4]),
    "two models, confined": gives((0, 1, 2, 3), driver=[0, 1, 2, T4], slurmd=whole(0, 1, 2, 3), **CONFINED),
    "a driver that names no model": gives((1, 0), driver=["Device Minor: 0", 1], nvml=found(1, 0)),
    "the same, and no NVML": gives(None, driver=["Device Minor: 0", 1]),
    "a silent NVML": gives(None, nvml=SILENT),
    "a GPU that NVML has lost": gives(None, nvml=[Gpu(None), *found(0, 1, 2)]),
    "AutoDetect=nvml": gives((2, 3, 0, 1), gres=AUTO, slurmd=whole(*BUS), nvml=found(*BUS)),
    "AutoDetect=nvidia sorts by name": gives(
        (2, 3, 0, 1), gres="AutoDetect=nvidia", slurmd=whole(0, 1, 2, 3), driver=BUS
    ),
    "AutoDetect, and slurmd fails": gives((2, 3, 0, 1), gres=AUTO, nvml=found(*BUS)),
    "the same, with MIG": gives(None, gres=AUTO, nvml=found(*BUS, mig=True)),
    "the same, with no NVML": gives(None, gres=AUTO, driver=BUS),
    "MIG by AutoDetect": gives((1, 1, 0), gres=AUTO, slurmd=MIG, driver=BUS),
    "MIG by MultipleFiles": gives((1, 1, 0), gres=f"Name=gpu MultipleFiles={instance(1, 21)}", slurmd=MIG, driver=BUS),
    "MIG that slurmd has split": gives(None, gres=AUTO, slurmd=listing(*instance(1, 21).split(",")), driver=BUS),
    "MultipleFiles that is no MIG": gives(
        (2,),
        gres="Name=gpu MultipleFiles=/dev/nvidia0,/dev/dri/card0",
        slurmd=listing("/dev/nvidia0,/dev/dri/card0"),
        driver=BUS,
    ),
    "ConstrainDevices": gives((0, 1, 2, 3), slurmd=listing("/dev/nvidia[0-3]", count=4), driver=BUS, **CONFINED),
    "ConstrainDevices, and slurmd fails": gives(None, driver=BUS, nvml=found(*BUS), **CONFINED),
    "ConstrainDevices without task/cgroup": gives((2, 3, 0, 1), cgroup=CONFINED["cgroup"], driver=BUS),
    "task/cgroup without ConstrainDevices": gives((2, 3, 0, 1), slurm=CONFINED["slurm"], driver=BUS),
    "env_uuid that Slurm ignores": gives((2, 3, 0, 1), gres=f"{FILES} Flags=env_uuid", driver=BUS),
    "the same with AutoDetect": gives(
        (2, 3, 0, 1), gres=f"{AUTO}\nName=gpu Flags=env_uuid", slurmd=whole(0, 1, 2, 3), driver=BUS
    ),
    "env_uuid, and slurmd fails": gives(None, gres=f"{AUTO}\nName=gpu Flags=env_uuid", nvml=found(*BUS)),
    "UUIDs by slurmd's word": gives((1, 0), gres=AUTO, slurmd=whole(1, 0, flags="HAS_FILE,UUID"), driver=BUS),
    "another vendor": gives(None, gres="Name=gpu File=/dev/dri/renderD128", dev=()),
    "Slurm hands out no GPUs": gives(None, slurm="GresTypes=nic", driver=BUS),
    "a range that is none": gives(None, gres="Name=gpu File=/dev/nvidia[0,,1]", driver=BUS),
}


@pytest.mark.parametrize(("node", "minors"), NODES.values(), ids=NODES)
def test_each_index_stands_for_the_device_that_an_obedient_job_gets(machine, node, minors):
    assert machine.build(**node).minors() == minors
    assert machine.minors() == minors


def test_plain_files_and_a_driver_need_neither_nvml_nor_slurmd(machine):
    machine.build(driver=BUS).minors()
    assert machine.nvml_calls == 0 and not (machine.root / "slurmd.ran").exists()


@pytest.mark.parametrize(
    ("release", "has_own"), [("23.11.11", False), ("24.05.8", True), ("26.05.3", True), ("?", True)]
)
def test_a_slurmd_that_may_clear_the_limits_of_its_cgroup_is_given_no_cgroups(machine, release, has_own):
    machine.build(slurmd=listing("/dev/nvidia[0-3]", count=4), release=release, **CONFINED)
    assert machine.minors() == (0, 1, 2, 3)
    read = (machine.root / "slurmd.read").read_text()
    assert CONFINED["slurm"] in read and FILES in read
    assert ("CgroupPlugin=disabled" in read, CONFINED["cgroup"] in read) == (has_own, not has_own)


def test_a_driver_that_blocks_is_given_up_on(machine, monkeypatch):
    monkeypatch.setattr(gpu_discovery, "DRIVER_SECONDS", 0.05)
    machine.build(driver=BUS)
    os.mkfifo(stuck := machine.root / "driver/0000:09:00.0/stuck")
    stuck.replace(stuck.with_name("information"))
    with open(stuck.with_name("information"), "r+b", 0):
        assert machine.minors() is None


def test_a_slurmd_that_hangs_is_given_up_on(machine, monkeypatch):
    monkeypatch.setattr(gpu_discovery, "SLURMD_SECONDS", 0.05)
    machine.build(**CONFINED).write("sbin/slurmd", "#!/bin/sh\nexec sleep 600")
    assert machine.minors() is None


def test_autodetection_from_inside_a_jobs_device_cgroup_is_not_believed(machine, monkeypatch):
    machine.build(gres=AUTO, slurmd=whole(2), **CONFINED)
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: not path.endswith("nvidia0") and access(path, mode))
    assert machine.minors() is None


def test_the_answer_is_found_once(machine):
    machine.build(gres=AUTO, slurmd=whole(*BUS), nvml=found(*BUS))
    assert gpu_order.remembered() is None
    assert machine.minors() == machine.minors() == gpu_order.remembered() == (2, 3, 0, 1)
    assert machine.nvml_calls == 1 and (machine.root / "slurmd.ran").read_text() == "\n"
    assert gpu_order.remembered("n2") is None


@pytest.mark.parametrize("nvml", [NOT_INSTALLED, SILENT])
def test_a_guess_is_not_kept(machine, nvml):
    machine.build(nvml=nvml).minors()
    assert gpu_order.remembered() is None
    machine.nvml = found(*BUS)
    assert machine.minors() == (2, 3, 0, 1)


def test_nothing_is_written_unless_asked(machine):
    assert machine.build(driver=BUS).minors(writes=False) == (2, 3, 0, 1)
    assert not (machine.root / "run").exists()


@pytest.mark.parametrize(
    "changed", ["slurm.conf", "gres.conf", "cgroup.conf", "more.conf", "n1.pid", "dev/nvidia4", "dev/nvidia-caps/cap21"]
)
def test_a_change_of_the_node_ends_the_memory(machine, changed):
    machine.write("more.conf", FILES)
    assert machine.build(gres="Include more.conf", driver=BUS).minors() == gpu_order.remembered() == (2, 3, 0, 1)
    machine.write(changed, "# changed")
    assert gpu_order.remembered() is None


def test_a_reboot_ends_the_memory(machine, monkeypatch):
    assert machine.build(driver=BUS).minors() == gpu_order.remembered() == (2, 3, 0, 1)
    monkeypatch.setattr(proc, "space", lambda: "another boot")
    assert gpu_order.remembered() is None


def test_a_record_that_users_can_write_is_ignored(machine):
    machine.build(driver=BUS).minors()
    (machine.root / "run" / gpu_order.RECORD).chmod(0o666)
    assert gpu_order.remembered() is None


def test_remembering_imports_nothing_that_a_clean_hook_lacks():
    code = "import os, sys, gpuleash.node.records; before = set(sys.modules); from gpuleash.node import gpu_order"
    code += "; gpu_order.records.ROOT = '/nonexistent'; gpu_order.remembered(); print(*set(sys.modules) - before)"
    env = os.environ | {"PYTHONPATH": str(CHECKOUT / "src")}
    assert subprocess.check_output([sys.executable, "-BS", "-c", code], env=env).split() == [b"gpuleash.node.gpu_order"]


TYPES = {
    "no type": ("NodeName=n1 Gres=gpu:4", FILES, False),
    "one type, with shards": ("NodeName=n1 Gres=gpu:a:4,shard:8", f"{FILES} Type=a\nName=shard Count=8", False),
    "two in slurm.conf": ("NodeName=n[0-3] Gres=gpu:a:2,gpu:1g.10gb:7", AUTO, True),
    "two by default": ("NodeName=DEFAULT Gres=gpu:a:2,gpu:b:2\nNodeName=n1 CPUs=4", AUTO, True),
    "two on another node": ("NodeName=n2 Gres=gpu:a:2,gpu:b:2\nNodeName=n1 Gres=gpu:a:4", AUTO, False),
    "two in gres.conf": ("", "Name=gpu Type=a File=/dev/nvidia0\nName=gpu Type=b File=/dev/nvidia1", True),
    "a dynamic node that detects them": ("", AUTO, True),
}


@pytest.mark.parametrize(("slurm_conf", "gres", "several"), TYPES.values(), ids=TYPES)
def test_several_types_are_seen_in_either_file(machine, slurm_conf, gres, several):
    assert machine.build(gres=gres, slurm=slurm_conf).site().several_types is several


@pytest.mark.parametrize(
    ("gres", "indexes"),
    [
        ("gpu:a100:3(IDX:0,2-3)", [0, 2, 3]),
        ("gpu:a:1(IDX:0),nic:1(IDX:1),gpu:1g.10gb:2(IDX:4-5)", [0, 4, 5]),
        ("shard:1(IDX:2)", [2]),
        ("mps:10(IDX:1)", [1]),
        ("shard:a100:3(0/4,3/4,0/4)", [1]),
        ("gpu_mem:8(IDX:1),gpu(CNT:2),gpu:0(IDX:)", []),
        ("", []),
    ],
)
def test_the_controller_names_whole_and_shared_gpus(gres, indexes):
    row = "     Nodes={} CPU_IDs=0 Mem=0 GRES={}\n"
    shown = "   JOB_GRES=gpu:9\n" + row.format("n[1-2]", gres) + row.format("n3", "gpu:1(IDX:7)")
    assert slurm.gpus_shown(shown, "n2") == indexes
