"""Packs modules into the files that hooks import from. The hooks' own Python runs this as a script.

A packed file is an index and then code. The index has each module's source, and how far from the end its code starts.
"""

import __future__

import ast
import json
import marshal
import sys
from pathlib import Path

NO_DOCSTRINGS = 2  # As `python -OO`, which also drops asserts.


def compile_lean(source: Path, installed_as: Path) -> bytes:
    """Without what only readers and mypy need, because a clean hook spends more time loading code than running it."""
    module = ast.parse(source.read_bytes())
    module.body = [each for each in module.body if not _imports_from_future(each)]
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    flags = __future__.annotations.compiler_flag
    return marshal.dumps(compile(module, str(installed_as), "exec", flags, optimize=NO_DOCSTRINGS))


def _imports_from_future(statement: ast.stmt) -> bool:
    """Such a line sets a flag of the compiler's, and yet it also imports a module at every start."""
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def pack(sources: list[Path], destination: Path) -> bytes:
    index, packed = {}, b""
    for source in sources:
        name = ".".join(source.with_suffix("").parts).removesuffix(".__init__")
        packed = compile_lean(source, destination / source) + packed
        index[name] = (str(source), len(packed))
    return marshal.dumps(index, 2) + packed  # Later versions of the format are not reproducible.


def main(destination: str, parts: str) -> None:
    """`parts` is JSON, with the sources of each file. All are in the working directory, and go to `destination`."""
    for part, sources in json.loads(parts).items():
        packed = pack([Path(source) for source in sources], Path(destination))
        Path(f"packed-{part}.{sys.implementation.cache_tag}").write_bytes(packed)


if __name__ == "__main__":
    main(*sys.argv[1:])
