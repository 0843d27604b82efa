import json
import re

import pytest

from gpuleash.cli.install import command, elf
from gpuleash.cli.outcome import Refusal
from lab import cache
from lab.checkup import doctor_with
from lab.cluster import slurm_release
from lab.product import call
from lab.waiting import until

INSTALL, UNINSTALL = "gpuleash install --prefix /run/p", "gpuleash uninstall --prefix /run/p"
LISTING = "find /run/p -printf '%p %y %m %i\\n' | sort"
FILES = "find /run/p ! -type d -o -name '*gpuleash*' | sort"
UNWIRE = "sed -i -E '/^(Pro|Epi)log=/d' /etc/slurm/slurm.conf"


@pytest.fixture
def quick(product):
    """Installs to /run/p without the compiler's wait."""
    return f"{INSTALL} --shim {product.prefix}/lib/gpuleash/spank_gpuleash.so"


@pytest.fixture(scope="session")
def copied(product):
    """Puts what an install would write in /run/p, for the tests that only start from there."""
    stage, shim = product.directory / "stage", product.prefix / "lib/gpuleash/spank_gpuleash.so"
    cache.build_once(stage, lambda: call(product.command, *INSTALL.split()[1:], "--shim", shim, "--destdir", stage))
    return f"cp -a {stage}/run/p /run"


@pytest.fixture
def installed(boot, copied):
    return boot(prefix="/run/p", prepare=lambda node: node.ok(copied, "root"))


def upgrade(node, command, release):
    """Install from a copy of the package that calls itself `release`."""
    node.ok(
        f"""set -e; rm -rf /run/new; mkdir /run/new
        cp -r $(python -c 'import gpuleash; print(*gpuleash.__path__)') /run/new
        echo '__version__ = "{release}"' >/run/new/gpuleash/__init__.py; PYTHONPATH=/run/new {command}""",
        "root",
    )


@pytest.mark.parametrize(
    ("before", "said"),
    [
        ("mount -t tmpfs lab /usr/include/slurm", "libslurm-dev"),
        ("export CC=/none/cc", "apt install gcc"),
        ("export CPPFLAGS=-nostdinc", "libc6-dev"),
        ("export CFLAGS=-Dstep=+", "does not compile"),
        ("export CC='cc \"'", "CC"),
        ("set -- --slurm-include /tmp", "slurm/spank.h"),
        ("set -- --shim /bin/true", "no Slurm plugin"),
    ],
)
def test_a_failed_build_names_the_cure_and_writes_nothing(node, before, said):
    done = node.run(f'{before}; {INSTALL} "$@"', "root")
    assert done.code == 1 and said in done.err and "Traceback" not in done.err
    assert not node.exists("/run/p")


@pytest.mark.parametrize(
    ("obstacle", "said"),
    [
        ("mount -t tmpfs -o size=200k lab /run/p", "No space"),
        ("mount -t tmpfs -o ro lab /run/p", "Read-only"),
        ("touch /run/p/share", "/run/p/share"),
        ("mkdir -p /run/p/libexec/gpuleash/epilog", "Is a directory"),
    ],
)
def test_a_failed_write_leaves_the_prefix_as_it_was(node, quick, obstacle, said):
    before = node.ok(f"mkdir /run/p; {obstacle}; {LISTING}", "root")
    done = node.run(quick, "root")
    assert done.code == 1 and said in done.err
    assert node.ok(LISTING, "root") == before


def test_a_user_is_told_to_be_root_and_warned_about_a_prefix_of_their_own(node, quick):
    done = node.run(quick)
    assert done.code == 1 and "Run it as root" in done.err
    done = node.run(f"{quick} --prefix mine")
    assert done.code == 0 and "a user can write" in done.err


@pytest.mark.parametrize("umask", ["077", "000"])
def test_modes_do_not_depend_on_the_umask(node, quick, umask):
    node.ok(f"umask {umask}; {quick}", "root")
    assert set(node.ok("find /run/p -printf '%y%m\\n'").split()) == {"d755", "f644", "f755"}


def test_installing_again_touches_nothing_but_mends_what_is_wrong(node, copied, quick):
    before = node.ok(f"{copied}; {LISTING}", "root")
    assert "Nothing changed" in node.ok(INSTALL, "root")  # So the compiler gives the same plugin each time.
    assert node.ok(LISTING) == before
    node.ok(f"chown ana /run/p/libexec/gpuleash/prolog; chmod 644 /run/p/libexec/gpuleash/epilog; {quick}", "root")
    assert set(node.ok("stat -c %U%a /run/p/libexec/gpuleash/*").split()) == {"root755"}


def test_several_nodes_can_install_to_a_shared_prefix_at_once(node, quick):
    installs = [node.start(quick, "root") for _ in range(4)]
    assert [install.wait().code for install in installs] == [0] * 4
    assert "Nothing changed" in node.ok(quick, "root") and not node.ok("find /run/p -name '*.new'")


@pytest.mark.parametrize("prefix", ["", "/run/a b", "/run/a#b", "/run/a*", "/run/a\nb", "/run/it's"])
def test_a_prefix_that_slurm_could_not_name_is_refused(prefix):
    with pytest.raises(Refusal) as refusal:
        command.checked_prefix(prefix)
    assert refusal.value.code == 2


def test_a_bad_prefix_or_mode_exits_2_and_writes_nothing(node):
    for option in ("--prefix '/run/p q'", "--mode audti"):
        assert node.run(f"{INSTALL} {option}", "root").code == 2
    assert not node.ok("find /run -maxdepth 1 -name 'p*'")


def test_with_no_settings_file_it_says_first_that_it_will_enforce_and_how_to_audit(node, quick):
    said = node.ok(quick, "root")
    assert said.startswith("There is no settings file, so gpuleash will ENFORCE") and not node.exists("/run/p/etc")
    assert "above pyxis" in said and "last line" not in said
    advice = re.search(r"^    sudo (.* --mode audit)$", said.partition("Prolog=")[0], re.MULTILINE)[1]
    assert node.ok(advice, "root").startswith("Mode is audit, so gpuleash ends nothing")
    assert node.read("/run/p/etc/gpuleash.conf") == "Mode=audit\n"


def test_an_audit_needs_nothing_in_etc_slurm_and_outlasts_an_install_and_an_uninstall(installed, quick):
    """A pod mounts its own /etc/slurm."""
    done = installed.run(f"{quick} --mode audit", "root")
    assert done.code == 0 and done.out.startswith("Mode is audit")
    stamp = installed.ok("stat -c '%i %z' /run/p/etc/gpuleash.conf")
    assert installed.ok(f"rm /etc/slurm/gpuleash.conf; {quick}", "root").startswith("Mode is audit")
    installed.complete("srun hold left")
    until(lambda: installed.log("leak"), "the leak to be logged")
    assert installed.untouched("left") and not installed.log("signal")
    assert "The settings in /run/p/etc/gpuleash.conf stay" in installed.ok(UNINSTALL, "root")
    assert installed.ok("stat -c '%i %z' /run/p/etc/gpuleash.conf") == stamp


def test_an_odd_prefix_reaps_and_passes_doctor(boot, quick):
    prefix, install = "/run/é$HOME;(a=b),{c}%s&", f"cd /run; {quick}" + ' --prefix "x/../${P#/run/}/"'
    cluster = boot(prefix=prefix, prepare=lambda node: node.ok(install, "root", P=prefix))
    cluster.ok("srun hold left")
    cluster.wait_dead(cluster.pid("left"))
    cluster.ok(doctor_with("installation", "hooks", "shim"), "root")


def test_destdir_gets_every_file_and_none_names_it(node, quick):
    node.ok(f"{quick} --destdir /run/stage", "root")
    assert not node.exists("/run/p") and node.run("grep -rl /run/stage /run/stage").code == 1
    staged = node.ok("cd /run/stage/run/p; find . -type f | sort")
    assert "./share/man/man5/gpuleash.conf.5" in staged and "./share/zsh/site-functions/_gpuleash" in staged
    assert node.ok(f"{quick} >/dev/null; cd /run/p; find . -type f | sort", "root") == staged


def test_a_warning_of_the_compilers_stops_only_the_tests_build(node):
    node.write("/run/warn.h", "static void unused(int parameter) {}\n")
    node.ok(INSTALL, "root", CFLAGS="-include /run/warn.h")
    done = node.run(INSTALL, "root", CFLAGS="-include /run/warn.h -Werror")
    assert done.code == 1 and "unused-function" in done.err and "unused-parameter" in done.err


def test_no_damage_to_a_shim_gets_past_its_reader(product):
    image, (year, month) = (product.prefix / "lib/gpuleash/spank_gpuleash.so").read_bytes(), slurm_release()
    assert elf.plugin_release(image) == f"{year}.{month:02}"
    damaged = [image[:length] for length in (0, 4, 20, 64, 1000, len(image) // 2, len(image) - 100)]
    damaged += [image[:16] + b"\xff" * 48 + image[64:], image[:-2000] + b"\xff" * 2000]
    damaged += [image.replace(b"plugin_version", b"plugin_vintage")]
    assert {elf.plugin_release(each) for each in damaged} == {None}


def test_headers_of_another_release_get_a_warning(node):
    node.ok(
        r"cp -r /usr/include/slurm /run; sed -i 's/\(define SLURM_VERSION_NUMBER\) .*/\1 0x150800/' /run/slurm/*.h",
        "root",
    )
    done = node.run(f"{INSTALL} --slurm-include /run", "root")
    assert done.code == 0 and "the plugin is for Slurm 21.08" in done.err


def test_an_upgrade_under_a_running_job_harms_nothing_and_still_reaps(installed, quick):
    job = installed.submit("srun bash -c 'hold left; await go'; echo step $? >result; await end")
    installed.pid("left")
    upgrade(installed, f"CFLAGS=-g {INSTALL}", "8.0")  # Each of the two replaces the plugin with another.
    upgrade(installed, quick, "9.0")
    assert installed.untouched("left")
    installed.write("go", "")
    installed.wait_dead(installed.pid("left"))
    installed.write("end", "")
    installed.wait_gone(job)
    assert (installed.read("result"), installed.job_state(job)) == ("step 0\n", "COMPLETED")
    assert installed.next_job_finds_gpus_free()
    assert len(installed.ok("ls /run/p/lib/gpuleash/*/epilog.py").split()) == 2


def test_an_upgrade_removes_a_page_that_is_no_more_and_keeps_the_sites(node, copied, quick):
    node.ok(copied, "root")
    manifest = json.loads(node.read("/run/p/share/gpuleash/manifest.json"))
    manifest["files"] += ["share/man/man1/gpuleash-old.1", "../gpuleash", "bin/other"]
    node.write("/run/p/share/gpuleash/manifest.json", json.dumps(manifest))
    paths = ["/run/p/share/man/man1/gpuleash-old.1", "/run/p/share/man/man1/gpuleash-site.1"]
    paths += ["/run/gpuleash", "/run/p/bin/other"]
    for path in paths:
        node.write(path, "")
    node.ok(quick, "root")
    assert list(map(node.exists, paths)) == [False, True, True, True]


def test_uninstall_under_a_running_job_leaves_slurm_working_and_a_second_leaves_nothing(installed):
    job = installed.submit("srun bash -c 'touch started; await go' && srun true")
    installed.wait_file("started")
    assert "uninstall again" in installed.ok(UNINSTALL, "root")
    installed.write("go", "")
    installed.wait_gone(job)
    done = installed.run("srun -Q echo works")
    assert (installed.job_state(job), done.out, done.err) == ("COMPLETED", "works", "")
    installed.wait_state("idle")

    installed.ok(f"{UNWIRE}; {UNINSTALL}", "root")  # The daemons still have the old lines.
    installed.run_empty_job()
    installed.wait_state("idle")

    installed.ok("scontrol reconfigure", "root")
    until(lambda: "uninstall again" not in installed.ok(UNINSTALL, "root"), "the last files to go")
    assert installed.ok(FILES) == ""
    installed.restart_slurmd()
    installed.run_empty_job()
    installed.wait_state("idle")
    assert "not installed" in installed.ok(UNINSTALL, "root")


def test_a_script_that_a_site_script_or_a_link_leads_to_stays(boot, copied):
    def prepare(node):
        node.ok(f"{copied}; mkdir /etc/slurm/p.d; ln -s /run/p/libexec/gpuleash/prolog /etc/slurm/p.d/50", "root")
        node.write("/etc/slurm/site", "#!/bin/sh\nexec $(echo /run/p)/libexec/gpuleash/epilog\n", 0o755)

    cluster = boot(prefix="/run/p", prepare=prepare, slurm={"Prolog": "/etc/slurm/p.d/*", "Epilog": "/etc/slurm/site"})
    cluster.ok(UNINSTALL, "root")
    cluster.run_empty_job()
    cluster.wait_state("idle")


def test_a_script_that_a_sites_own_may_call_stays_until_it_is_no_longer_run(boot, copied):
    parts = "e.d"

    def prepare(node):
        node.ok(f"{copied}; cd /etc/slurm; mkdir {parts}; ln -s /run/p/libexec/gpuleash/epilog {parts}/50", "root")
        node.write("/etc/slurm/site", f'#!/bin/sh -e\nfor part in $(dirname $0)/{parts}/*; do "$part"; done\n', 0o755)

    cluster = boot(prefix="/run/p", prepare=prepare, slurm={"Prolog": None, "Epilog": "/etc/slurm/site"})
    cluster.ok(UNINSTALL, "root")
    assert cluster.ok("ls /run/p/libexec/gpuleash") == "epilog"
    cluster.run_empty_job()
    cluster.wait_state("idle")
    assert "uninstall again" in cluster.ok(UNINSTALL, "root")
    cluster.ok(f"rm /etc/slurm/{parts}/50; echo exit >/etc/slurm/site; {UNINSTALL}", "root")
    assert cluster.ok(FILES) == ""


def test_with_the_controller_silent_the_scripts_stay(installed):
    installed.kill(installed.daemon("slurmctld"), "STOP")
    installed.ok(f"{UNWIRE}; {UNINSTALL}", "root")
    installed.kill(installed.daemon("slurmctld"), "CONT")
    installed.run_empty_job()
    installed.wait_state("idle")


def test_a_required_shim_is_not_taken_away(installed):
    installed.ok("sed s/optional/required/ /run/p/share/gpuleash/plugstack.conf >/etc/slurm/plugstack.conf", "root")
    before = installed.ok(LISTING)
    done = installed.run(UNINSTALL, "root")
    assert done.code == 1 and "plugstack.conf, line 1" in done.err and installed.ok(LISTING) == before


def test_uninstall_of_another_prefix_names_the_one_in_use(installed):
    assert UNINSTALL in installed.ok("gpuleash uninstall --prefix /run/none", "root")


@pytest.mark.parametrize("installed_too", [False, True])
def test_uninstall_follows_no_link_into_another_prefix(node, copied, quick, installed_too):
    """As /lib leads into /usr."""
    node.ok(f"{copied}; mkdir /run/q; ln -s ../p/lib /run/q/lib", "root")
    if installed_too:
        node.ok(f"{quick} --prefix /run/q", "root")
    before = node.ok(FILES)
    node.ok("gpuleash uninstall --prefix /run/q", "root")
    assert node.ok(FILES) == before and node.ok("find /run/q -type f") == ""


@pytest.mark.parametrize("manifest", ["true", "rm $M", "echo '{\"files\": 3' >$M"])
def test_uninstall_takes_all_of_its_own_and_nothing_else(node, copied, manifest):
    node.write("/run/p/share/man/man1/other.1", "")
    node.ok(f"{copied}; {manifest}", "root", M="/run/p/share/gpuleash/manifest.json")
    done = node.run(UNINSTALL)
    assert done.code == 1 and "Run it as root" in done.err
    node.ok(UNINSTALL, "root")
    assert node.ok(FILES) == "/run/p/share/man/man1/other.1"
