import json
import re
import shlex
import struct

import pytest

from lab import nvml
from lab.checkup import doctor_with
from lab.cluster import Cluster, slurm_release
from lab.files import program_text
from lab.waiting import until

CONF, STACK = "/etc/slurm/slurm.conf", "/etc/slurm/plugstack.conf"
WHOLE = "gpuleash doctor"
WIRING = doctor_with("hooks", "controller", "health")
# For a mount namespace: all that a case may change becomes a copy, and only the daemons are shared.
OWN_COPIES = program_text(__file__, "own_copies.sh")


def outcome(done):
    """Doctor's exit code, and each finding that is not ok as `level check: message | fix`."""
    assert done.out.endswith("}"), done.err
    findings = [finding for finding in json.loads(done.out)["findings"] if finding["level"] != "ok"]
    assert all(finding["fix"] for finding in findings)
    return done.code, ["{level} {check}: {message} | {fix}".format(**finding) for finding in findings]


def doctor(node, command=WIRING, user="root", **env):
    return outcome(node.run(f"{command} --json", user, **env))


def as_install_says(product):
    return {"HealthCheckProgram": f"{product.prefix}/libexec/gpuleash/health", "HealthCheckInterval": 300}


def names(cluster):
    return {"P": cluster.prefix, "H": cluster.hooks, "CONF": CONF, "STACK": STACK}


@pytest.fixture
def healthy(boot, product):
    """Boots clusters that are wired as `install` says, each with its own copy of the prefix."""

    def make(slurm=(), **options):
        cluster = boot("", as_install_says(product) | dict(slurm), **options)
        cluster.ok(f"cp -a {product.prefix} /run/copy; mount --bind /run/copy {product.prefix}", "root")
        cluster.change = lambda script: cluster.ok(f"set -e; {script}", "root", **names(cluster))
        return cluster

    return make


@pytest.fixture(scope="module")
def stock(product):
    """One such cluster, for all the tests that run no job and change nothing but through `changed`."""
    with Cluster(product, "", as_install_says(product)) as cluster:
        yield cluster


@pytest.fixture
def changed(stock):
    """Runs a command after a change that only it sees."""

    def run(change, command):
        script = f"{OWN_COPIES}{{ {change}\n}} >&2\n{command}"
        return stock.run('unshare --mount bash -c "$SCRIPT"', "root", SCRIPT=script, **names(stock))

    return run


@pytest.fixture
def doctor_after(changed):
    return lambda change, command=WIRING: outcome(changed(change, f"{command} --json"))


def test_a_stock_cluster_wired_as_install_says_is_green(stock):
    assert doctor(stock, WHOLE, "ana") == (0, [])
    shown = stock.ok(WHOLE, "root")
    assert shown.endswith("All is well.") and f"installed under {stock.prefix}" in shown
    assert not re.search(r"\b(shim|sweep|mark|moment|condemned|survivor|trespass)", shown)
    assert not stock.exists("/var/log/gpuleash.jsonl")


def site_script(body):
    """Makes /etc/slurm/site the Epilog."""
    return f"cat >/etc/slurm/site <<EOF\n#!/bin/bash\n{body}\nEOF\nchmod +x /etc/slurm/site; " + epilog(
        "/etc/slurm/site"
    )


def epilog(value):
    return f'sed -i "s|^Epilog=.*|Epilog={value}|" $CONF'


LINKED = "mkdir /etc/slurm/e.d; ln -s $H/epilog /etc/slurm/e.d/50-leash; "
AS_SLURMD = "sleep 0.02; SLURM_SCRIPT_CONTEXT=epilog_slurmd SLURM_JOB_ID=7"  # File times are coarse.
UNSCHEDULED = "sed -i /^HealthCheck/d $CONF; "
ACCELERATOR = "mknod /dev/accel0 c 1 7; echo Name=gpu File=/dev/accel0 >>/etc/slurm/gres.conf; "
NO_DEVICE = "echo >/etc/slurm/gres.conf; rm /dev/nvidia* /dev/kfd; mkdir /dev/nvidia-caps; "
VENV = "/usr/bin/python3 -m venv --without-pip /run/venv"


def settings(*lines):
    return f"printf '%s\\n' {shlex.join(lines)} >/etc/slurm/gpuleash.conf"


CGROUPS = "sed -i s/linuxproc/cgroup/ $CONF; "
NHC = "cp /bin/true /etc/slurm/nhc; sed -i 's|^HealthCheckProgram=.*|HealthCheckProgram=/etc/slurm/nhc|' $CONF; "
SYSTEMD = "mkdir -p /run/systemd/system; "
AUDIT_UNDER_PREFIX = "mkdir $P/etc; echo Mode=audit >$P/etc/gpuleash.conf; "
NO_SETTINGS = "rm /etc/slurm/gpuleash.conf; "

# By the checks that they bear on.
GOOD = {
    "hooks controller": {
        "glob": LINKED + epilog("/etc/slurm/e.d/*"),
        "site script that has run it": site_script('"$H/epilog" || true') + f"; {AS_SLURMD} /etc/slurm/site",
        "includes": """cd /etc/slurm; mkdir more; grep -E '^(Pro|Epi)log=' $CONF | tr A-Z a-z >more/lab.conf
            sed -i -E '/^(Pro|Epi)log=/d' $CONF; echo 'Include more.conf # hooks' >>$CONF
            echo 'include /etc/slurm/more/%c.conf' >more.conf""",
    },
    "shim": {
        "plugstack elsewhere": """mkdir /etc/slurm/s.d; mv $STACK /etc/slurm/s.d/a.conf
            echo 'include s.d/*.conf' >/etc/slurm/stack; echo PlugStackConfig=/etc/slurm/stack >>$CONF""",
        "before pyxis": "echo optional /none/spank_pyxis.so >>$STACK",
    },
    "health": {
        "a timer beside NHC": NHC + "gpuleash health",
        "from a loop": UNSCHEDULED + "gpuleash health",
    },
    "devices": {
        "named accelerator": ACCELERATOR + settings("Devices=/dev/accel*"),
        "any accelerator under Scope=all": ACCELERATOR + settings("Scope=all"),
        "mig": "echo Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap21 >/etc/slurm/gres.conf",
        "wsl": NO_DEVICE + "mknod /dev/dxg c 1 7",
        "named device": NO_DEVICE + "mknod /dev/accel0 c 1 7; " + settings("Devices=/dev/accel*,/dev/elsewhere*"),
    },
    "timeouts": {
        "grace by KillWait": "sed -i s/KillWait=3/KillWait=90/ $CONF",
        "long timeout": "echo PrologEpilogTimeout=600 >>$CONF",
        "no grace beside cgroups": CGROUPS + settings("GraceSeconds=1"),
    },
    "limits": {"commented limit": "echo '#* hard locks 10' >>/etc/security/limits.conf"},
    "settings": {
        "new settings": settings("Mode=warn Drain=no ExemptUsers=@ana,ben"),
        "on in one partition": settings("Mode=off", "PartitionName=gpu Mode=enforce"),
        "another node's line": "echo 'NodeName=node[2-4]' >>$CONF; " + settings("NodeName=node[2-4] Mode=off"),
        "log to a pod's stdout": settings("LogFile=/proc/1/fd/1"),
        "log to a named pipe": "mkfifo -m 600 /run/log; " + settings("LogFile=/run/log"),
        "exempt binary and script": settings("ExemptPrograms=/bin/sleep,/usr/bin/ldd"),
        "exempt copy of python": f"{VENV} --copies; " + settings("ExemptPrograms=/run/venv/bin/python"),
        "audit under the prefix": NO_SETTINGS + AUDIT_UNDER_PREFIX + "true",
    },
}


@pytest.mark.parametrize(("checks", "case"), [(checks, case) for checks, cases in GOOD.items() for case in cases])
def test_other_good_wirings_are_green_too(doctor_after, checks, case):
    assert doctor_after(GOOD[checks][case], doctor_with(*checks.split())) == (0, [])


SMALL_RUN = "mkdir -p /run/gpuleash; mount -t tmpfs -o size=64k,nr_inodes=32,mode=755 lab /run/gpuleash; "
BAD = {
    "no epilog": ("sed -i /^Epilog=/d $CONF", "error hooks: Epilog does not lead.*add Epilog=/.*/epilog"),
    "site script that has not run it": (
        site_script("$H/epilog"),
        "warning hooks: not sure whether Epilog=.*doctor --prove",
    ),
    "swapped": (epilog("$H/prolog"), "error hooks: Epilog leads to gpuleash's prolog"),
    "empty glob": (epilog("/etc/slurm/e.d/*"), "error hooks: .*matches no file, so Slurm drains"),
    "plain file in glob": (
        LINKED + "touch /etc/slurm/e.d/README; " + epilog("/etc/slurm/e.d/*"),
        "error hooks: .*README",
    ),
    "no link": (
        "mkdir /etc/slurm/e.d; cp /bin/true /etc/slurm/e.d; " + epilog("/etc/slurm/e.d/*"),
        "warning hooks: not sure.*ln -s /.*/epilog /etc/slurm/e.d/zz-gpuleash$",
    ),
    "no link in a glob with an ending": (
        "cp /bin/true /etc/slurm/a.sh; " + epilog("/etc/slurm/*.sh"),
        "warning hooks: not sure.*ln -s /.*/epilog /etc/slurm/zz-gpuleash.sh$",
    ),
    "user's site script": (site_script("$H/epilog") + "; chown ana /etc/slurm/site", "error hooks: .*user can write"),
    "no plugstack": ("rm $STACK", "error shim: .*does not list the plugin.*include /.*/plugstack.conf"),
    "listed twice": ("cat $P/share/gpuleash/plugstack.conf >>$STACK", "error shim: .*line 2.*second time"),
    "required": ("sed s/optional/required/ $P/share/gpuleash/plugstack.conf >$STACK", "warning shim: .*required"),
    "no hooks argument": ("echo optional $P/lib/gpuleash/*.so >$STACK", "error shim: .*no hooks="),
    "after pyxis": ("sed -i '1i optional /none/spank_pyxis.so' $STACK", "warning shim: .*pyxis before.*first line"),
    "shim missing": ("rm $P/lib/gpuleash/*.so", "error shim: .*is missing.*gpuleash install"),
    "shim cut short": ("truncate -s 5000 $P/lib/gpuleash/*.so", "error shim: .*damaged"),
    "noexec": ("mount -o remount,bind,noexec $P", "error shim: Slurm cannot load"),
    "closed prefix": ("chmod 700 $P", "warning shim: users cannot enter"),
    "user's hook": ("chown ana $H/prolog", "error ownership: .*/prolog.*chown root"),
    "writable code": ("chmod o+w $P/lib/gpuleash/*/gpuleash/settings.py", "error ownership: .*settings.py"),
    "writable records": ("mkdir -p /run/gpuleash; chmod 777 /run/gpuleash", "error ownership: the records"),
    "no interpreter": ("sed -i s/python3/gone/ $H/epilog", "error installation: .*does not start.*not found"),
    "old code": ("echo >>$(echo $P/lib/gpuleash/*/gpuleash/settings.py)", "warning installation: the hooks' copy"),
    "uninstalled": ("gpuleash uninstall --prefix $P", "error installation: gpuleash is not installed under /var"),
    "pgid": ("sed -i s/linuxproc/pgid/ $CONF", "warning slurm: .*proctrack/pgid"),
    "short grace": ("echo GraceSeconds=1 >/etc/slurm/gpuleash.conf", "warning timeouts: .*KillWait=3"),
    "short timeout": ("echo PrologEpilogTimeout=60 >>$CONF", "warning timeouts: PrologEpilogTimeout=60"),
    "locks": (
        "mkdir -p /etc/security/limits.d; echo '@gpu - locks 99' >/etc/security/limits.d/9.conf",
        "warning limits: /etc/security/limits.d/9.conf, line 1",
    ),
    "off": ("echo Mode=off >/etc/slurm/gpuleash.conf", "warning settings: Mode=off"),
    "unknown user": ("echo ExemptUsers=anna >/etc/slurm/gpuleash.conf", "warning settings: .*'anna'"),
    "no settings file": (
        NO_SETTINGS + "true",
        "warning settings: .*no settings file, so gpuleash enforces.*--mode audit",
    ),
    "unknown node": (settings("NodeName=nod1 Mode=audit"), "warning settings: .*no such node"),
    "NHC": (
        NHC + SYSTEMD + "true",
        "warning health: .*has not run.*keep /etc/slurm/nhc .*enable --now gpuleash-health.timer",
    ),
    "NHC in a pod": (NHC + "true", "warning health: .*has not run.*keep /etc/slurm/nhc .*a pod's entry point"),
    "no log directory": ("echo LogFile=/none/log >/etc/slurm/gpuleash.conf", "warning settings: .*mkdir -p /none"),
    "no health": (UNSCHEDULED + "true", "warning health: .*has not run.*add HealthCheckProgram"),
    "displaced health check": ("sed -i '1i HealthCheckProgram=/bin/true' $CONF", "error hooks: .*true no longer runs"),
    "no blocks in /run": (SMALL_RUN + "cat /dev/zero >/run/gpuleash/f || true", "error ownership: .*is full"),
    "no inodes in /run": (SMALL_RUN + "touch /run/gpuleash/{1..99} || true", "error ownership: .*is full"),
    "no device": (NO_DEVICE + settings("Devices=/dev/accel*"), r"warning devices: .*/dev/dxg, /dev/accel\*"),
    "another accelerator": (ACCELERATOR, "warning devices: gres.conf lists /dev/accel0 .*Devices=.*Scope=all"),
    "exempt venv": (
        f"{VENV}; " + settings("ExemptPrograms=/run/venv/bin/python"),
        "warning settings: .*leads to /usr/bin/python3.*others share.*descendants.*service's script",
    ),
    "exempt shell": (settings("PartitionName=gpu ExemptPrograms=/bin/sh"), "warning settings: .*others share"),
    "unknown group": (settings("ExemptUsers=@staf"), "warning settings: .*'@staf'.*no such group"),
    "unknown partition": (settings("PartitionName=gpus Mode=audit"), "warning settings: .*no such partition"),
    "off on this node": (settings("NodeName=node[1-4] Mode=off"), "warning settings: Mode=off"),
    "a partition's grace": (
        "echo PrologEpilogTimeout=600 >>$CONF; " + settings("PartitionName=gpu GraceSeconds=900"),
        "warning timeouts: .* s that a hook may take in partition gpu",
    ),
    "log to the hook's stdout": (settings("LogFile=/dev/stdout"), "warning settings: .*own output.*/proc/1/fd/1"),
    "log to a user's pipe": (
        "mkfifo /run/log; chown ana /run/log; " + settings("LogFile=/run/log"),
        "warning settings: a user can write to /run/log",
    ),
    "no interval": ("sed -i /^HealthCheckInterval/d $CONF", "warning health: HealthCheckInterval is 0, so Slurm never"),
}


@pytest.mark.parametrize("case", BAD)
def test_each_fault_is_named_with_its_fix(doctor_after, case):
    change, expected = BAD[case]
    level, check = expected.partition(":")[0].split()
    code, findings = doctor_after(change, doctor_with(check))
    assert any(re.match(expected, finding) for finding in findings), findings
    assert code == (level == "error"), findings


def test_a_second_epilog_line_hides_the_first_only_on_older_slurms(doctor_after):
    code, findings = doctor_after("echo Epilog=/bin/true >>$CONF")
    assert code == any("only the last line counts" in finding for finding in findings) == (slurm_release() < (24, 5))


@pytest.mark.parametrize("key", ["Prolog", "Epilog"])
def test_a_sites_line_that_ours_displaces_is_an_error_only_on_older_slurms(doctor_after, key):
    code, findings = doctor_after(f"sed -i '1i {key}=/bin/true' $CONF")
    assert code == any(f"{key}=/bin/true no longer runs" in one for one in findings) == (slurm_release() < (24, 5))


def test_the_fix_for_no_settings_file_starts_an_audit(changed):
    fix = f"$({doctor_with()} | grep -o 'gpuleash install [^`]*') --shim $P/lib/gpuleash/*.so"
    done = changed(NO_SETTINGS + fix, doctor_with())
    assert "Mode is audit, so gpuleash ends nothing" in done.out and done.out.endswith("All is well."), done.err


def test_a_site_with_cgroups_is_told_what_it_gains_and_is_promised_no_grace(changed):
    said = changed(CGROUPS + "true", doctor_with("slurm", "timeouts")).out
    assert all(words in said for words in ("dead rank", "over ssh", "memory was released", "even with GPULEASH=job"))
    assert "GraceSeconds=30 does not delay Slurm" in said and "at least" not in said
    lines = re.search(r"the two lines (\S+) and (\S+) in /etc/slurm/gpuleash.conf", said).groups()
    assert lines == ("ReapAt=rank", "Unowned=adopt")
    said = changed(CGROUPS + settings(*lines), doctor_with("slurm")).out
    assert "two lines" not in said and said.endswith("All is well.")


NO_SETTING_LOCKS = program_text(__file__, "no_setting_locks.c")


def test_a_kernel_that_refuses_the_mark_as_gvisor_does_is_an_error(doctor_after):
    build = f"cc -x c -o /run/sandbox - <<<{shlex.quote(NO_SETTING_LOCKS)}"
    code, (finding,) = doctor_after(build, f"/run/sandbox {doctor_with('limits')}")
    assert code == 1 and re.match("error limits: .*gVisor, so steps cannot be tracked", finding)


def test_a_shim_for_another_release_is_an_error_that_its_fix_cures(healthy):
    cluster = healthy()
    (year, month), shim = slurm_release(), f"{cluster.prefix}/lib/gpuleash/spank_gpuleash.so"
    number = cluster.ok("echo SLURM_VERSION_NUMBER | cc -E -include slurm/slurm.h - | tail -1")
    image = cluster.path(shim).read_bytes()
    cluster.write("/run/shim", image.replace(*(struct.pack("I", n) for n in (int(number, 16), 0x150800))))
    cluster.change(f"mv /run/shim {shim}")
    assert "--gpuleash" not in cluster.ok("srun --help")
    code, (finding,) = doctor(cluster, doctor_with("shim"))
    assert code == 1 and f"built for Slurm 21.08, so Slurm {year}.{month:02} does not load it" in finding
    cluster.change(finding.partition("sudo ")[2])
    assert doctor(cluster, WHOLE) == (0, [])


def test_a_users_hook_is_not_run(changed):
    hook = "printf '#!/bin/sh\\ntouch /run/ran\\n' >$H/prolog"
    command = f"{WHOLE} >&2 || ls /run"
    assert "ran" in changed(hook, command).out.split()
    assert changed(f"{hook}; chown ana $H/prolog", command).out == "munge"


def test_a_bad_settings_file_exits_2_and_the_rest_is_still_checked(doctor_after):
    code, (shim, bad) = doctor_after("rm $STACK; printf '\\nMode=enforse' >/etc/slurm/gpuleash.conf", WHOLE)
    assert code == 2 and "line 2" in bad and "Did you mean enforce" in bad and "shim" in shim


def test_lines_that_the_controller_has_not_read_are_pointed_out(healthy):
    cluster = healthy({"Epilog": None})
    cluster.change("echo Epilog=$H/epilog >>$CONF")
    assert "scontrol reconfigure" in doctor(cluster)[1][0]
    cluster.change("scontrol reconfigure")
    until(lambda: doctor(cluster) == (0, []), "a green doctor")


def test_a_configless_node_is_green(healthy):
    cluster = healthy({"SlurmctldParameters": "enable_configless"}, slurmd="slurmd --conf-server 127.0.0.1:6817")
    cluster.change(AUDIT_UNDER_PREFIX + "rm /etc/slurm/*")
    shown = cluster.ok(WHOLE, "root")
    assert "/run/slurm/conf/slurm.conf" in shown and shown.endswith("All is well.")


@pytest.mark.parametrize("slurmd", ["slurmd -f /run/etc2/slurm.conf", "SLURM_CONF=/run/etc2/slurm.conf slurmd"])
def test_slurm_conf_is_the_one_that_slurmd_was_given(healthy, slurmd):
    cluster = healthy(slurmd=f"cp -a /etc/slurm /run/etc2; {slurmd}")
    cluster.change("rm /etc/slurm/gpuleash.conf $STACK")  # The settings beside slurmd's file are found too.
    command = doctor_with("slurm", "shim")
    assert doctor(cluster, command) == (0, [])
    assert doctor(cluster, command, SLURM_CONF=CONF)[0] == 1
    assert "SLURM_CONF names /none" in doctor(cluster, command, SLURM_CONF="/none")[1][0]


def test_missing_capabilities_are_named(healthy):
    cluster, command = healthy(slurmd="setpriv --bounding-set -sys_ptrace slurmd"), doctor_with("capabilities")
    code, (finding,) = doctor(cluster, command)
    assert code == 0 and "CAP_SYS_PTRACE is missing for slurmd," in finding
    code, findings = doctor(cluster, f"setpriv --bounding-set -kill {command}")
    assert code == 1 and "CAP_KILL" in findings[0]


def test_a_hard_limit_that_slurmd_cannot_raise_is_an_error(healthy):
    cluster = healthy(slurmd="ulimit -x 100; setpriv --bounding-set -sys_resource slurmd")
    code, (finding,) = doctor(cluster, doctor_with("limits"))
    assert code == 1 and "steps cannot be tracked" in finding


def test_a_troubled_nvml_is_a_warning(node):
    node.configure("")
    nvml.add_nvml(node)
    assert doctor(node, doctor_with("nvml")) == (0, [])
    for knobs, said in (({"memory_error1": 15}, f"GPU {nvml.MINORS.index(1)}"), ({"error": 18}, "different versions")):
        nvml.steer(node, **knobs)
        code, (finding,) = doctor(node, doctor_with("nvml"))
        assert code == 0 and said in finding


def test_a_hung_nvml_and_a_stopped_controller_do_not_hang_it(healthy):
    cluster = healthy()
    nvml.add_nvml(cluster, hang=1)
    cluster.kill(cluster.daemon("slurmctld"), "STOP")
    code, findings = doctor(cluster, WHOLE)
    assert code == 0 and [finding.partition(":")[0] for finding in findings] == ["warning controller", "warning nvml"]


def test_a_pyslurm_that_crashes_is_a_warning(doctor_after):
    crashing = "echo 'import os; os.abort()' >/run/pyslurm.py; export PYTHONPATH=/run"
    code, (finding,) = doctor_after(crashing, doctor_with("pyslurm"))
    assert code == 0 and "pyslurm does not work" in finding


def test_before_slurm_is_wired_it_says_which_lines_to_add(boot, product):
    code, findings = doctor(boot(leash=False), f"gpuleash doctor --prefix {product.prefix}")
    for line in ("Prolog={}/libexec/gpuleash/prolog", "Epilog={}/libexec/gpuleash/epilog", "include {}/share"):
        assert any(line.format(product.prefix) in finding for finding in findings)
    assert code == 1 and not any("not installed" in finding for finding in findings)


def test_with_no_slurm_it_says_so(node):
    code, findings = doctor(node, WHOLE)
    assert code == 1 and "no slurm.conf was found" in findings[0]


def behind(healthy, script, body, slurm=()):
    """A cluster that has had a site's script in front of one hook from its start."""

    def prepare(node):
        hook = f"{node.product.prefix}/libexec/gpuleash/{script}"
        node.write("/etc/slurm/site", f"#!/bin/bash\n{body.format(hook)}\n", 0o755)

    key = "HealthCheckProgram" if script == "health" else script.title()
    cluster = healthy({key: "/etc/slurm/site", **dict(slurm)}, prepare=prepare)
    return cluster


@pytest.mark.parametrize("body", ["exit 0\n{}", "env -i {} || true"])
def test_it_stays_unsure_of_a_hook_that_a_job_did_not_run(healthy, body):
    cluster = behind(healthy, "epilog", body)
    cluster.run_empty_job()
    code, (finding,) = doctor(cluster)
    assert code == 0 and re.match("warning hooks: not sure whether Epilog=.*--prove", finding)


DISPATCHER = program_text(__file__, "dispatcher.sh")


def test_behind_a_dispatcher_like_slurm_mux_it_is_not_sure_until_a_job_has_shown_it(healthy, product):
    def prepare(node):
        node.write("/run/adm/mux", DISPATCHER, 0o755)
        links = "ln -s mux $s; mkdir ${s}_slurmd.d; ln -s $P/libexec/gpuleash/$s ${s}_slurmd.d/leash.${s}_slurmd"
        node.ok(f"cd /run/adm; for s in prolog epilog; do {links}; done", "root", P=product.prefix)

    cluster = healthy({"Prolog": "/run/adm/prolog", "Epilog": "/run/adm/epilog"}, prepare=prepare)
    code, findings = doctor(cluster, WHOLE)
    assert code == 0 and len(findings) == 2
    assert all(re.match(r"warning hooks: not sure .* \| run `gpuleash doctor --prove`", one) for one in findings)
    cluster.run_empty_job()
    assert doctor(cluster) == (0, [])


def test_the_node_is_known_by_slurms_name_for_it(healthy):
    cluster = healthy(slurmd="slurmd -N node1")
    cluster.change("hostname pod-7; " + settings("NodeName=node1 Mode=off"))
    assert "Mode=off" in doctor(cluster, doctor_with())[1][0]


def test_slurmd_is_found_under_debians_name_for_it(healthy):
    cluster = healthy(slurmd="ln -s /usr/sbin/slurmd /run/slurmd-wlm; exec -a slurmd /run/slurmd-wlm")
    assert cluster.status(cluster.daemon("slurmd"), "Name") == "slurmd-wlm"
    assert doctor(cluster, doctor_with("capabilities")) == (0, [])
