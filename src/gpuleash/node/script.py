"""Which script an interpreter runs, from its command line."""

from __future__ import annotations

import os

from gpuleash.model import Frozen
from gpuleash.node import proc
from gpuleash.text import decode

MOST_BYTES = 16384  # Of a command line. The script comes near its start.


class Syntax(Frozen):
    """An interpreter's options, as far as they decide which word is the script."""

    no_script: tuple[str, ...] = ()  # The code is on the command line, or on stdin.
    with_value: tuple[str, ...] = ()  # The value is the rest of the word, or else the next word.
    with_suffix: tuple[str, ...] = ()  # The value is the rest of the word, which may be empty.
    module: str = ""  # Its value is a module's name.
    file: tuple[str, ...] = ()  # Its value is the script.
    prefixes: tuple[str, ...] = ("-",)


PYTHON = Syntax(no_script=("c",), with_value=("W", "X", "Q", "--check-hash-based-pycs", "--jit"), module="m")
SHELL = Syntax(no_script=("c", "s"), with_value=("o", "O", "--rcfile", "--init-file"), prefixes=("-", "+"))
NODE = Syntax(
    no_script=("e", "p", "--eval", "--print"),
    with_value=("r", "C", "--require", "--import", "--loader", "--conditions", "--env-file", "--title"),
)
INTERPRETERS = {
    **dict.fromkeys(("python", "pypy", "platform-python"), PYTHON),
    **dict.fromkeys(("sh", "bash", "dash", "zsh", "ksh", "mksh", "csh", "tcsh", "bsd-csh"), SHELL),
    **dict.fromkeys(("node", "nodejs"), NODE),
    "perl": Syntax(no_script=("e", "E"), with_value=("I",), with_suffix=tuple("CdDFimMVx")),
    "ruby": Syntax(no_script=("e",), with_value=("I", "r", "C", "E"), with_suffix=tuple("FiKWx")),
    "julia": Syntax(
        no_script=("e", "E", "--eval", "--print"),
        with_value=("C", "J", "L", "p", "t", "--load", "--procs", "--sysimage", "--threads"),
    ),
    "lua": Syntax(with_value=("e", "l")),
    "php": Syntax(no_script=("r",), with_value=("c", "d", "z"), file=("f",)),
    "tclsh": Syntax(),
    "Rscript": Syntax(no_script=("e",)),
    "R": Syntax(no_script=("e", "--args"), with_value=("d", "g"), file=("f", "--file")),  # Rscript execs this.
}


def of(program: str, folder: int, thread: str) -> str | None:
    """The script's absolute path, or the module's name. This can block, as any read of a process's memory can."""
    if (syntax := syntax_of(program)) is None:
        return None
    fd = os.open(f"task/{thread}/cmdline", os.O_RDONLY, dir_fd=folder)
    try:
        words = decode(os.read(fd, MOST_BYTES)).split("\0")[1:-1]
    finally:
        os.close(fd)
    name, is_module = named_in(words, syntax)
    if is_module or not name:
        return name or None
    if not name.startswith("/"):
        try:
            cwd = os.readlink(f"task/{thread}/cwd".encode(), dir_fd=folder)
        except proc.GONE:
            return None
        name = f"{decode(cwd).removesuffix(' (deleted)')}/{name}"
    return os.path.normpath("/" + name.lstrip("/"))


def syntax_of(program: str) -> Syntax | None:
    """A version may follow the name: python3.13t, pypy3.9-c, zsh-5.9."""
    name = program.rpartition("/")[2]
    version_at = next((at for at, char in enumerate(name) if char.isdigit()), len(name))
    return INTERPRETERS.get(name[:version_at].removesuffix("-"))


def named_in(arguments: list[str], syntax: Syntax) -> tuple[str, bool]:
    """The script as it was typed, or "", and whether it is a module."""
    words = iter(arguments)
    for word in words:
        if word == "--":
            word = next(words, "")
            return ("" if word == "-" else word), False
        if word == "-":
            break
        if not word.startswith(syntax.prefixes):
            return word, False
        for option, rest in _options(word):
            if option in syntax.no_script:
                return "", False
            if option == syntax.module or option in syntax.file:
                return rest or next(words, ""), option == syntax.module
            if option in syntax.with_value and not rest:
                next(words, "")
            if option in syntax.with_value or option in syntax.with_suffix:
                break
    return "", False


def _options(word: str) -> list[tuple[str, str]]:
    """Each option in a word, with what follows it there: `-uWerror` begins with u, and then W and `error`."""
    if word.startswith("--"):
        option, _, value = word.partition("=")
        return [(option, value)]
    return [(word[at], word[at + 1 :]) for at in range(1, min(len(word), 32))]
