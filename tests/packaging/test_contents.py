import configparser
import re
import subprocess
import sys

import pytest

from lab.cluster import slurm_release
from lab.product import CHECKOUT, call

YEAR, MONTH = slurm_release()
SLURM = f"{YEAR}.{MONTH:02}"
# Stand-ins for one of Slurm's packages, at another version.
CONTROL = "Package: slurm-smd\nVersion: {}-1\nArchitecture: all\nMaintainer: test\nDescription: test\n"
SPEC = "Name: slurm\nVersion: {}\nRelease: 1\nSummary: test\nLicense: MIT\n%description\n%files\n"
RELEASES = {f"{YEAR - 1}.11.9": True, f"{YEAR + 1}.02.0~rc1": True, f"{SLURM}.0": False, f"{SLURM}.99": False}


def deb_files(path):
    rows = (line.split() for line in call("dpkg-deb", "--contents", path).splitlines())
    return {row[5][1:]: (row[0], row[1]) for row in rows if not row[0].startswith("d")}


def rpm_files(path):
    listing = call("rpm", "-qp", "--qf", "[%{FILEMODES:perms} %{FILEUSERNAME}/%{FILEGROUPNAME} %{FILENAMES}\n]", path)
    return {name: (mode, owner) for mode, owner, name in map(str.split, listing.splitlines()) if mode[0] != "d"}


def test_both_packages_have_the_same_files_and_only_root_can_write_them(package):
    rpm, deb = rpm_files(package("rpm")), deb_files(package("deb"))
    assert deb.keys() - rpm.keys() == {"/usr/share/doc/gpuleash/changelog.Debian.gz"}
    assert {name.rpartition(".")[2] for name in rpm.keys() - deb.keys()} == {"pyc"}
    assert all(rpm[name] == deb[name] for name in rpm.keys() & deb.keys())
    files = rpm | deb
    assert files.pop("/usr/bin/gpuleash") == ("-rwxr-xr-x", "root/root")
    assert set(files.values()) == {("-rw-r--r--", "root/root")}
    assert files.keys() >= {
        "/etc/logrotate.d/gpuleash",
        f"/usr/lib/gpuleash/shim/{SLURM}.so",
        "/usr/lib/gpuleash/python/gpuleash/hooks/entry.py",
        "/usr/lib/gpuleash/python/pynvml.py",
        "/usr/lib/systemd/system/gpuleash-health.service",
        "/usr/lib/systemd/system/gpuleash-health.timer",
        "/usr/share/doc/gpuleash/alerts.yml",
        "/usr/share/doc/gpuleash/copyright",
    }


def test_lintian_finds_no_error(package):
    call("lintian", "--fail-on", "error", package("deb"))


def test_the_licences_of_gpuleash_and_of_the_nvml_binding_are_in_it(package, tmp_path):
    call("dpkg-deb", "--extract", package("deb"), tmp_path)
    text = (tmp_path / "usr/share/doc/gpuleash/copyright").read_text()
    assert text.startswith((CHECKOUT / "LICENSE").read_text())
    assert "NVIDIA Corporation" in text
    assert "THE POSSIBILITY OF SUCH DAMAGE" in text
    assert call("rpm", "-qp", "--licensefiles", package("rpm")) == "/usr/share/doc/gpuleash/copyright\n"


def test_no_file_names_the_directory_it_was_built_in(package, workshop, tmp_path):
    call("dpkg-deb", "--raw-extract", package("deb"), tmp_path)
    contents = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert not [path for path, data in contents.items() if bytes(workshop) in data or b"/tmp/gpuleash-" in data]


def test_an_upgrade_keeps_the_sites_logrotate_rule(package):
    assert call("rpm", "-qp", "--configfiles", package("rpm")) == "/etc/logrotate.d/gpuleash\n"
    assert call("dpkg-deb", "--info", package("deb"), "conffiles") == "/etc/logrotate.d/gpuleash\n"


def test_dpkg_lets_only_the_same_slurm_release_in_beside_it(admin, package):
    assert f"+slurm{SLURM}_" in package("deb").name
    admin.ok(f"dpkg -i {package('deb')}")
    for version, refused in RELEASES.items():
        admin.cluster.write("slurm/DEBIAN/control", CONTROL.format(version))
        admin.ok("chmod 755 slurm/DEBIAN; dpkg-deb --build slurm")
        done = admin.run("dpkg -i slurm.deb")
        assert (done.code != 0, "breaks slurm-smd" in done.err) == (refused, refused)


def test_rpm_lets_only_the_same_slurm_release_in_beside_it(admin, package):
    assert f".slurm{SLURM}." in package("rpm").name
    for version, refused in RELEASES.items():
        admin.cluster.write("slurm.spec", SPEC.format(version))
        admin.ok(f'rpmbuild -bb --define "_topdir $PWD/{version}" slurm.spec')
        said = admin.run(f"rpm -U --test {version}/RPMS/*/*.rpm {package('rpm')}").err
        assert "python3-psutil >= 5.8 is needed" in said
        assert ("conflicts with gpuleash" in said) == refused


def test_systemd_accepts_the_units_and_the_service_ends_a_leak(admin, package):
    cluster, units = admin.cluster, "/usr/lib/systemd/system/gpuleash-health"
    admin.add_lines(admin.ok(f"dpkg -i {package('deb')}"))
    checked = admin.run(f"systemd-analyze verify --man=no {units}.service {units}.timer")
    assert (checked.code, "gpuleash" in checked.err) == (0, False), checked.err
    cluster.configure("Mode=audit")
    assert not admin.leak_is_ended("a")
    cluster.configure("")
    service = configparser.ConfigParser()
    service.read_string(cluster.read(f"{units}.service"))
    admin.ok(f"env -i PATH=$PATH {service['Service']['ExecStart']}")
    assert not cluster.pinned(0)


def test_an_image_is_built_for_an_audit_or_says_that_it_will_enforce(admin, package):
    """The Containerfile's own line, on a node that has the package."""
    text = (CHECKOUT / "packaging/container/Containerfile").read_text().replace("\\\n", "")
    (line,) = re.findall(r"^RUN (.*\$\{MODE\}.*)", text, re.MULTILINE)
    admin.ok(f"dpkg -i {package('deb')}; rm /usr/bin/cc /usr/bin/gcc")
    assert re.search("will ENFORCE.*--build-arg MODE=audit", admin.ok(line, MODE=""))
    assert admin.ok(line, MODE="audit").startswith("Mode is audit")
    assert admin.cluster.read("/usr/etc/gpuleash.conf") == "Mode=audit\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["deb", "--slurm-include", "/nowhere"], "/nowhere has no slurm/spank.h"),
        (["rpm", "--revision", "1-2"], "--revision starts with a digit"),
        (["deb", "--maintainer", "a\nDepends: b"], "--maintainer takes one line"),
    ],
)
def test_a_build_that_cannot_work_says_why_and_writes_nothing(tmp_path, arguments, cause):
    command = [sys.executable, CHECKOUT / "packaging/build.py", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert cause in done.stderr
    assert not list(tmp_path.iterdir())
