"""Build a .deb or an .rpm for the Slurm release whose headers are installed.

Run it on the nodes' distribution, with a Python that has `pip install '.[lab]'`. It needs no root and no network.
"""

from __future__ import annotations

import argparse
import email.utils
import gzip
import hashlib
import importlib.metadata
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from staging import CHECKOUT, HERE, call, compile_code, launcher, unpack_wheel

from gpuleash import __version__
from gpuleash.cli.install import InstallError, layout, manual, runtime, shim

CODE = str("/usr" / layout.COMMAND_CODE)
MAINTAINER = "The gpuleash maintainers <gpuleash@maintainers.invalid>"
DOCS = "/usr/share/doc/gpuleash"
TOOLS = {"deb": ("dpkg-deb", "dpkg"), "rpm": ("rpmbuild", "rpm-build (on Debian, rpm)")}

Facts = dict[str, str]


def refuse(message: str) -> NoReturn:
    raise InstallError(f"{message}. In a venv, run: pip install '.[lab]'")


def fill(template: str, facts: Facts) -> bytes:
    return re.sub(r"@([A-Z_]+)@", lambda name: facts[name[1]], (HERE / template).read_text()).encode()


def write(root: Path, name: str, data: bytes, mode: int = 0o644) -> None:
    path = root / name.lstrip("/")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    path.chmod(mode)


def installed(name: str) -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        refuse(f"{sys.executable} lacks {name}")


def licences(binding: bytes) -> bytes:
    """nvidia-ml-py has no licence file. Its terms are the comment that opens pynvml.py."""
    terms = re.match(rb"(#.*\n)+", binding)
    if not terms or b"Redistribution and use" not in terms[0]:
        raise InstallError("pynvml.py no longer opens with the BSD licence, so check whether it may be packaged")
    return (CHECKOUT / "LICENSE").read_bytes() + f"\n{CODE}/pynvml.py is from nvidia-ml-py:\n\n".encode() + terms[0]


def stage(root: Path, image: bytes, facts: Facts) -> None:
    """The files of both packages. Debian 12 has no nvidia-ml-py, so they carry this Python's."""
    code = root / CODE.lstrip("/")
    unpack_wheel(code)
    for name, data in manual.files(refuse).items():
        write(code, str(manual.READY_MADE.relative_to(layout.PACKAGE.parent) / name), data)
    binding = Path(str(installed("nvidia-ml-py").locate_file("pynvml.py"))).read_bytes()
    write(code, "pynvml.py", binding)
    write(root, facts["SHIM"], image)
    write(root, "/usr/bin/gpuleash", launcher(runtime.SYSTEM_PYTHON, CODE), 0o755)
    write(root, f"{DOCS}/copyright", licences(binding))
    copies = {"/etc/logrotate.d/gpuleash": HERE / "logrotate"}
    copies |= {f"/usr/lib/systemd/system/{unit.name}": unit for unit in HERE.glob("systemd/*")}
    pages = [
        CHECKOUT / "README.md",
        CHECKOUT / "CHANGELOG.md",
        *CHECKOUT.glob("docs/*.md"),
        HERE / "prometheus/alerts.yml",
    ]
    for name, source in (copies | {f"{DOCS}/{page.name}": page for page in pages}).items():
        write(root, name, source.read_bytes())


def build_deb(root: Path, facts: Facts) -> Path:
    write(root, f"{DOCS}/changelog.Debian.gz", gzip.compress(fill("changelog.in", facts), mtime=0))
    files = {path.relative_to(root): path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()}
    size = sum(map(len, files.values())) // 1024
    facts = facts | {"ARCHITECTURE": call("dpkg", "--print-architecture"), "KIB": str(size)}
    for template in (HERE / "deb").iterdir():
        text = fill(f"deb/{template.name}", facts)
        write(root, f"DEBIAN/{template.name}", text, 0o755 if text.startswith(b"#!") else 0o644)
    sums = (f"{hashlib.md5(data, usedforsecurity=False).hexdigest()}  {name}\n" for name, data in files.items())
    write(root, "DEBIAN/md5sums", "".join(sums).encode())
    call("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", root, root.parent)
    return next(root.parent.glob("*.deb"))


def build_rpm(root: Path, facts: Facts) -> Path:
    compile_code(runtime.SYSTEM_PYTHON, root / CODE.lstrip("/"), CODE)  # A .deb does that on the node.
    write(root.parent, "gpuleash.spec", fill("rpm/gpuleash.spec", facts))
    macros = {"stage": root, "_topdir": root.parent, "_tmppath": root.parent, "_dbpath": root.parent / "database"}
    call(
        "rpmbuild", "-bb", *(f"--define={key} {value}" for key, value in macros.items()), root.parent / "gpuleash.spec"
    )
    return next(root.parent.glob("RPMS/*/*.rpm"))


def build(args: argparse.Namespace) -> Path:
    tool, package = TOOLS[args.kind]
    if not shutil.which(tool):
        raise InstallError(f"{tool} is not installed. Install {package}")
    installed("hatchling")
    os.environ["LDFLAGS"] = f"{os.environ.get('LDFLAGS', '')} -s"  # Packages carry stripped binaries.
    built = shim.build(args.slurm_include)
    year, month = built.slurm.split(".")
    facts = {
        "VERSION": __version__,
        "REVISION": args.revision,
        "MAINTAINER": args.maintainer,
        "SLURM": built.slurm,
        "AFTER_SLURM": f"{year}.{int(month) + 1:02}",  # Above each point release, and not above the next release.
        "GLIBC": (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc "),
        "NVML_VERSION": installed("nvidia-ml-py").version,
        "DATE": email.utils.formatdate(int(os.environ.get("SOURCE_DATE_EPOCH") or time.time())),
        "CODE": CODE,
        "SHIM": f"/usr/lib/gpuleash/shim/{built.slurm}.so",
    }
    facts |= {part.stem.upper(): fill(part.name, facts).decode().rstrip() for part in HERE.glob("*.sh")}
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="gpuleash-") as scratch:
        root = Path(scratch, "root")
        stage(root, built.image, facts)
        made = build_deb(root, facts) if args.kind == "deb" else build_rpm(root, facts)
        args.output.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(made, args.output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=TOOLS)
    parser.add_argument("--output", metavar="DIR", type=Path, default=Path("dist"), help="where (default: dist)")
    parser.add_argument("--revision", metavar="N", default="1", help="raise it to replace a build of this version")
    parser.add_argument("--maintainer", metavar="TEXT", default=MAINTAINER, help="your site's NAME <ADDRESS>")
    parser.add_argument("--slurm-include", metavar="DIR", help="the directory that has slurm/spank.h")
    args = parser.parse_args()
    if not re.fullmatch(r"[0-9][0-9A-Za-z.]*", args.revision):
        parser.error("--revision starts with a digit, and has only digits, letters and dots")
    if not args.maintainer.strip() or not args.maintainer.isprintable() or "%" in args.maintainer:
        parser.error("--maintainer takes one line of text, with no %")
    try:
        print(build(args))
    except (InstallError, OSError) as error:
        sys.exit(f"build.py: {error}")


if __name__ == "__main__":
    main()
