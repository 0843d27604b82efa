import json
import re
import struct

import pytest

from lab import nvml
from lab.cluster import slurm_release
from lab.waiting import until

CONF, STACK = "/etc/slurm/slurm.conf", "/etc/slurm/plugstack.conf"


def doctor(node, command="gpuleash doctor", user="root", **env):
    """Its exit code, and each finding that is not ok as `level check: message | fix`."""
    done = node.run(f"{command} --json", user, **env)
    findings = [finding for finding in json.loads(done.out)["findings"] if finding["level"] != "ok"]
    assert all(finding["fix"] for finding in findings)
    return done.code, ["{level} {check}: {message} | {fix}".format(**finding) for finding in findings]


@pytest.fixture
def healthy(boot, product):
    """Boots clusters that are wired as `install` says, each with its own copy of the prefix."""

    def make(slurm=(), **options):
        health = {"HealthCheckProgram": f"{product.prefix}/libexec/gpuleash/health", "HealthCheckInterval": 300}
        cluster = boot("", health | dict(slurm), **options)
        cluster.ok(f"cp -a {product.prefix} /run/copy; mount --bind /run/copy {product.prefix}", "root")
        cluster.change = lambda script: cluster.ok(
            f"set -e; {script}", "root", P=product.prefix, H=cluster.hooks, CONF=CONF, STACK=STACK
        )
        return cluster

    return make


def test_a_stock_cluster_wired_as_install_says_is_green(healthy):
    cluster = healthy()
    assert doctor(cluster) == (0, [])
    assert doctor(cluster, user="ana") == (0, [])
    shown = cluster.ok("gpuleash doctor", "root")
    assert shown.endswith("All is well.") and f"installed under {cluster.prefix}" in shown
    assert not cluster.exists("/var/log/gpuleash.jsonl")


def site_script(body):
    """Makes /etc/slurm/site the Epilog."""
    return f"cat >/etc/slurm/site <<EOF\n#!/bin/bash\n{body}\nEOF\nchmod +x /etc/slurm/site; " + epilog(
        "/etc/slurm/site"
    )


def epilog(value):
    return f'sed -i "s|^Epilog=.*|Epilog={value}|" $CONF'


LINKED = "mkdir /etc/slurm/e.d; ln -s $H/epilog /etc/slurm/e.d/50-leash; "
UNSCHEDULED = "sed -i /^HealthCheck/d $CONF; "
TIMER = r"""cd /etc/systemd/system 2>/dev/null || { mkdir -p /etc/systemd/system; cd $_; }; mkdir -p timers.target.wants
printf '[Service]\nExecStart=/usr/bin/gpuleash health\n' >leash.service; echo '[Timer]' >leash.timer; """
GOOD = {
    "glob": LINKED + epilog("/etc/slurm/e.d/*"),
    "site script": site_script('"$H/epilog" || true'),
    "variables": site_script('top="$P"\nhooks=\\${top}/libexec/gpuleash\nexec "\\$hooks"/epilog'),
    "loop": LINKED + site_script('for part in "\\$(dirname "\\$0")"/e.d/*; do \\$part; done'),
    "run-parts": LINKED + "mv /etc/slurm/e.d /etc/slurm/parts; " + site_script("run-parts /etc/slurm/parts"),
    "includes": """cd /etc/slurm; mkdir more; grep -E '^(Pro|Epi)log=' $CONF | tr A-Z a-z >more/lab.conf
        sed -i -E '/^(Pro|Epi)log=/d' $CONF; echo 'Include more.conf # hooks' >>$CONF
        echo 'include /etc/slurm/more/%c.conf' >more.conf""",
    "plugstack elsewhere": """mkdir /etc/slurm/s.d; mv $STACK /etc/slurm/s.d/a.conf
        echo 'include s.d/*.conf' >/etc/slurm/stack; echo PlugStackConfig=/etc/slurm/stack >>$CONF""",
    "timer": UNSCHEDULED + TIMER + "ln -s ../leash.timer timers.target.wants/",
    "cron": UNSCHEDULED + "mkdir -p /etc/cron.d; echo '*/5 * * * * root gpuleash health' >/etc/cron.d/leash",
    "long timeout": "echo PrologEpilogTimeout=600 >>$CONF",
    "commented limit": "echo '#* hard locks 10' >>/etc/security/limits.conf",
    "audit": "echo Mode=audit >/etc/slurm/gpuleash.conf",
}


@pytest.mark.parametrize("case", GOOD)
def test_other_good_wirings_are_green_too(healthy, case):
    cluster = healthy()
    cluster.change(GOOD[case])
    assert doctor(cluster) == (0, [])


BAD = {
    "no epilog": ("sed -i /^Epilog=/d $CONF", "error hooks: Epilog does not lead.*add Epilog=/.*/epilog"),
    "commented call": (site_script("true # $H/epilog"), "error hooks: Epilog does not lead"),
    "swapped": (epilog("$H/prolog"), "error hooks: Epilog leads to gpuleash's prolog"),
    "empty glob": (epilog("/etc/slurm/e.d/*"), "error hooks: .*matches no file, so Slurm drains"),
    "plain file in glob": (LINKED + "touch /etc/slurm/e.d/README; " + epilog("/etc/slurm/e.d/*"), "error.*README"),
    "copied": ("cp $H/epilog /etc/slurm/e; " + epilog("/etc/slurm/e"), "warning hooks: .*is a copy"),
    "computed": (site_script("\\$(cat /etc/top)/libexec/gpuleash/epilog"), "warning hooks: .*cannot follow"),
    "user's site script": (site_script("$H/epilog") + "; chown ana /etc/slurm/site", "error hooks: .*user can write"),
    "no plugstack": ("rm $STACK", "error shim: .*does not list the shim.*include /.*/plugstack.conf"),
    "listed twice": ("cat $P/share/gpuleash/plugstack.conf >>$STACK", "error shim: .*line 2.*second time"),
    "required": ("sed s/optional/required/ $P/share/gpuleash/plugstack.conf >$STACK", "warning shim: .*required"),
    "no hooks argument": ("echo optional $P/lib/gpuleash/*.so >$STACK", "error shim: .*no hooks="),
    "before pyxis": ("echo optional /none/spank_pyxis.so >>$STACK", "warning shim: .*pyxis"),
    "shim missing": ("rm $P/lib/gpuleash/*.so", "error shim: .*is missing.*gpuleash install"),
    "shim cut short": ("truncate -s 5000 $P/lib/gpuleash/*.so", "error shim: .*damaged"),
    "noexec": ("mount -o remount,bind,noexec $P", "error shim: Slurm cannot load"),
    "closed prefix": ("chmod 700 $P", "warning shim: users cannot enter"),
    "user's hook": ("chown ana $H/prolog", "error ownership: .*/prolog.*chown root"),
    "writable code": ("chmod o+w $P/lib/gpuleash/*/gpuleash/decide.py", "error ownership: .*decide.py"),
    "writable records": ("mkdir -p /run/gpuleash; chmod 777 /run/gpuleash", "error ownership: the records"),
    "no interpreter": ("sed -i s/python3/gone/ $H/epilog", "error installation: .*does not start.*not found"),
    "old code": ("echo >>$(echo $P/lib/gpuleash/*/gpuleash/decide.py)", "warning installation: the hooks' copy"),
    "uninstalled": ("gpuleash uninstall --prefix $P", "error installation: gpuleash is not installed under /var"),
    "pgid": ("sed -i s/linuxproc/pgid/ $CONF", "warning slurm: .*proctrack/pgid"),
    "short grace": ("echo GraceSeconds=1 >/etc/slurm/gpuleash.conf", "warning timeouts: .*KillWait=3"),
    "short timeout": ("echo PrologEpilogTimeout=60 >>$CONF", "error timeouts: PrologEpilogTimeout=60"),
    "tight timeout": ("echo PrologEpilogTimeout=100 >>$CONF", "warning timeouts: PrologEpilogTimeout=100"),
    "locks": (
        "mkdir -p /etc/security/limits.d; echo '@gpu - locks 99' >/etc/security/limits.d/9.conf",
        "warning limits: /etc/security/limits.d/9.conf, line 1",
    ),
    "off": ("echo Mode=off >/etc/slurm/gpuleash.conf", "warning settings: Mode=off"),
    "unknown user": ("echo ExemptUsers=anna >/etc/slurm/gpuleash.conf", "warning settings: .*'anna'"),
    "exempt script": ("echo ExemptPrograms=$H/health >/etc/slurm/gpuleash.conf", "warning settings: .*a script"),
    "no log directory": ("echo LogFile=/none/log >/etc/slurm/gpuleash.conf", "warning settings: .*mkdir -p /none"),
    "no health": (UNSCHEDULED + TIMER + "true", "warning health: nothing schedules"),
    "no interval": ("sed -i /^HealthCheckInterval/d $CONF", "warning health: HealthCheckInterval is 0"),
}


@pytest.mark.parametrize("case", BAD)
def test_each_fault_is_named_with_its_fix(healthy, case):
    change, expected = BAD[case]
    cluster = healthy()
    cluster.change(change)
    code, findings = doctor(cluster)
    assert any(re.match(expected, finding) for finding in findings), findings
    assert code == expected.startswith("error"), findings


def test_a_second_epilog_line_hides_the_first_only_on_older_slurms(healthy):
    cluster = healthy()
    cluster.change("echo Epilog=/bin/true >>$CONF")
    code, findings = doctor(cluster)
    assert code == any("only the last line counts" in finding for finding in findings) == (slurm_release() < (24, 5))


def test_a_shim_for_another_release_is_an_error_that_its_fix_cures(healthy):
    cluster = healthy()
    (year, month), shim = slurm_release(), f"{cluster.prefix}/lib/gpuleash/spank_gpuleash.so"
    number = cluster.ok("echo SLURM_VERSION_NUMBER | cc -E -include slurm/slurm.h - | tail -1")
    image = cluster.path(shim).read_bytes()
    cluster.write("/run/shim", image.replace(*(struct.pack("I", n) for n in (int(number, 16), 0x150800))))
    cluster.change(f"mv /run/shim {shim}")
    assert "--gpuleash" not in cluster.ok("srun --help")
    code, (finding,) = doctor(cluster)
    assert code == 1 and f"built for Slurm 21.08, so Slurm {year}.{month:02} does not load it" in finding
    cluster.change(finding.partition("sudo ")[2])
    assert doctor(cluster) == (0, [])


def test_a_users_hook_is_not_run(healthy):
    cluster = healthy()
    cluster.change("printf '#!/bin/sh\\ntouch /run/ran\\n' >$H/prolog; chown ana $H/prolog")
    assert doctor(cluster)[0] == 1 and not cluster.exists("/run/ran")


def test_a_bad_settings_file_exits_2_and_the_rest_is_still_checked(healthy):
    cluster = healthy()
    cluster.change("rm $STACK; printf '\\nMode=enforse' >/etc/slurm/gpuleash.conf")
    code, (shim, settings) = doctor(cluster)
    assert code == 2 and "line 2" in settings and "Did you mean enforce" in settings and "shim" in shim


def test_lines_that_the_controller_has_not_read_are_pointed_out(healthy):
    cluster = healthy({"Epilog": None})
    cluster.change("echo Epilog=$H/epilog >>$CONF")
    assert "scontrol reconfigure" in doctor(cluster)[1][0]
    cluster.change("scontrol reconfigure")
    until(lambda: doctor(cluster) == (0, []), "a green doctor")


def test_a_configless_node_is_green(healthy):
    cluster = healthy({"SlurmctldParameters": "enable_configless"}, slurmd="slurmd --conf-server 127.0.0.1:6817")
    cluster.change("rm /etc/slurm/*")
    assert doctor(cluster) == (0, [])
    assert "/run/slurm/conf/slurm.conf" in cluster.ok("gpuleash doctor", "root")


@pytest.mark.parametrize("slurmd", ["slurmd -f /run/etc2/slurm.conf", "SLURM_CONF=/run/etc2/slurm.conf slurmd"])
def test_slurm_conf_is_the_one_that_slurmd_was_given(healthy, slurmd):
    cluster = healthy(slurmd=f"cp -a /etc/slurm /run/etc2; {slurmd}")
    cluster.change("rm /run/etc2/gpuleash.conf $STACK")
    assert doctor(cluster) == (0, [])
    assert doctor(cluster, SLURM_CONF=CONF)[0] == 1
    assert "SLURM_CONF names /none" in doctor(cluster, SLURM_CONF="/none")[1][0]


def test_missing_capabilities_are_named(healthy):
    cluster = healthy(slurmd="setpriv --bounding-set -sys_ptrace slurmd")
    code, (finding,) = doctor(cluster)
    assert code == 0 and "CAP_SYS_PTRACE is missing for slurmd," in finding
    code, findings = doctor(cluster, "setpriv --bounding-set -kill gpuleash doctor")
    assert code == 1 and "CAP_KILL" in findings[0]


def test_a_hard_limit_that_slurmd_cannot_raise_is_an_error(healthy):
    code, (finding,) = doctor(healthy(slurmd="ulimit -x 100; setpriv --bounding-set -sys_resource slurmd"))
    assert code == 1 and "no task is marked" in finding


@pytest.mark.parametrize(("knobs", "said"), [({"error": 18}, "different versions"), ({"memory_error1": 15}, "GPU 1")])
def test_a_troubled_nvml_is_a_warning(healthy, knobs, said):
    cluster = healthy(prepare=nvml.add_nvml)
    assert doctor(cluster) == (0, [])
    nvml.steer(cluster, **knobs)
    code, (finding,) = doctor(cluster)
    assert code == 0 and said in finding


def test_a_hung_nvml_and_a_stopped_controller_do_not_hang_it(healthy):
    cluster = healthy()
    nvml.add_nvml(cluster, hang=1)
    cluster.kill(cluster.daemon("slurmctld"), "STOP")
    code, findings = doctor(cluster)
    assert code == 0 and [finding.partition(":")[0] for finding in findings] == ["warning controller", "warning nvml"]


def test_a_pyslurm_that_crashes_is_a_warning(healthy):
    cluster = healthy()
    cluster.write("/run/site/pyslurm.py", "import os; os.abort()")
    code, (finding,) = doctor(cluster, PYTHONPATH="/run/site")
    assert code == 0 and "pyslurm does not work" in finding


def test_before_slurm_is_wired_it_says_which_lines_to_add(boot, product):
    code, findings = doctor(boot(leash=False), f"gpuleash doctor --prefix {product.prefix}")
    for line in ("Prolog={}/libexec/gpuleash/prolog", "Epilog={}/libexec/gpuleash/epilog", "include {}/share"):
        assert any(line.format(product.prefix) in finding for finding in findings)
    assert code == 1 and not any("not installed" in finding for finding in findings)


def test_with_no_slurm_it_says_so(node):
    code, findings = doctor(node)
    assert code == 1 and "no slurm.conf was found" in findings[0]
