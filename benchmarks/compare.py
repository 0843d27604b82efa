"""Each leak and each bystander, under gpuleash and under what clusters use instead."""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor

from benchmarks.cases import BYSTANDERS, LEAKS, Case
from lab.cluster import Cluster, has_cgroup_v1
from lab.product import Product

EPILOGS = {
    # As sites write it, it takes Slurm's index for the device's number.
    "`fuser -k`": "for gpu in ${SLURM_JOB_GPUS//,/ }; do fuser -k /dev/nvidia$gpu; done",
    # As in Slurm's etc/slurm.epilog.clean, it holds back while the user has another job on the node.
    "kill by user": '[ -n "$(squeue -h -t R,S -u $SLURM_JOB_UID)" ] || pkill -KILL -U $SLURM_JOB_UID',
}
WAYS = ["linuxproc", *EPILOGS, *["cgroup"] * has_cgroup_v1(), "gpuleash"]
KEEPS_A_CORE_BUSY = "without pause"  # Side by side, the ways that never end it would starve the others.


def goes_well(product: Product, way: str, name: str, case: Case) -> bool:
    slurm = {"KillWait": 10, "ProctrackType": f"proctrack/{'cgroup' if way == 'cgroup' else 'linuxproc'}"}
    if way in EPILOGS:
        slurm["Epilog"] = "/run/epilog"
    script = f"#!/bin/bash\nPATH=/usr/bin:/bin\n{EPILOGS.get(way)}\nexit 0\n"
    settings = " ".join(["GraceSeconds=10", *re.findall(r"`(\w+=\w+)`", name)])
    with Cluster(product, settings, slurm, leash=way == "gpuleash") as cluster:
        cluster.write("/run/epilog", script, 0o755)
        return case(cluster)


def report(product: Product, only: str) -> None:
    assert product.prefix  # Installed once, before the threads ask for it.
    for title, cases, good, bad in (
        ("Leak", LEAKS, "freed", "**pinned**"),
        ("Bystander", BYSTANDERS, "spared", "**killed**"),
    ):
        print(f"\n| {title} | {' | '.join(WAYS)} |\n|---|{'---|' * len(WAYS)}", flush=True)
        for name, case in cases.items():
            if only in name:
                with ThreadPoolExecutor(1 if KEEPS_A_CORE_BUSY in name else len(WAYS)) as pool:
                    runs = [pool.submit(goes_well, product, way, name, case) for way in WAYS]
                print(f"| {name} | {' | '.join(good if run.result() else bad for run in runs)} |", flush=True)
