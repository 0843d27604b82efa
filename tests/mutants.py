"""`make mutants [ARGS=MODULE...]`: how many small faults in kill/'s deciding modules do the rule's tables catch?

mutmut makes the mutants, with all of its operators. `mutmut run` would start pytest for each of nearly three thousand,
so this collects the tests once, and gives each mutant a fork and the tests that reach its line.
"""

import ast
import collections
import gc
import importlib
import os
import signal
import sys
from pathlib import Path

import libcst
import pytest
from mutmut.mutation.file_mutation import create_mutations

KILL = Path("src/gpuleash/kill").resolve()
NOT_DECIDING = {"__init__", "signal", "loop", "drain"}
TESTS = ["tests/rule", "--ignore=tests/rule/test_histories.py", "--ignore=tests/rule/test_any_snapshot.py"]
LEAST_PERCENT = 90
ENDLESS_CPU_SECONDS = 3  # For one test. None takes a tenth of that.


class Mutant:
    def __init__(self, path, statements, mutation):
        self.path, self._mutation, self._function = path, mutation, mutation.contained_by_top_level_function
        self.line = mutation.source_span.start_line
        statement = max(line for line in statements if line <= self.line)
        self.lines = range(statement, mutation.source_span.end_line + 1)

    def __str__(self):
        before, after = (
            " ".join(libcst.Module([]).code_for_node(node).split())
            for node in (self._mutation.original_node, self._mutation.mutated_node)
        )
        return f"{self.path.name}:{self.line}: {before}  ->  {after}"

    def put_in(self, functions):
        changed = self._function.deep_replace(self._mutation.original_node, self._mutation.mutated_node)
        replace(functions[self._function], changed)


class Control:
    """It replaces each function with itself. If a test then fails, to catch a mutant would prove nothing."""

    def put_in(self, functions):
        for tree, function in functions.items():
            replace(function, tree)


def replace(function, tree):
    """The function gets other code, so that those who have imported it by name get that too."""
    made = {}
    exec("from __future__ import annotations\n" + libcst.Module([tree]).code, function.__globals__, made)
    function.__code__, function.__defaults__ = made[function.__name__].__code__, made[function.__name__].__defaults__


def mutants_of(path):
    """The module's mutants, and its functions by their syntax trees. mutmut leaves constants and properties alone."""
    source, module = path.read_text(), importlib.import_module(f"gpuleash.kill.{path.stem}")
    tree, mutations, _, _ = create_mutations(str(path), source)
    functions = {}
    for top in tree.body:
        is_class = isinstance(top, libcst.ClassDef)
        for node in top.body.body if is_class else [top]:
            if isinstance(node, libcst.FunctionDef) and not node.decorators:
                functions[node] = vars(getattr(module, top.name.value) if is_class else module)[node.name.value]
    statements = {node.lineno for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)}
    in_functions = (each for each in mutations if isinstance(each.contained_by_top_level_function, libcst.FunctionDef))
    return [Mutant(path, statements, each) for each in in_functions], functions


def run(test):
    """The tables use no fixtures."""
    test.obj(**(test.callspec.params if hasattr(test, "callspec") else {}))


def lines_reached_by(tests):
    """By file and line, the numbers of the tests that reach it. They must all pass."""
    reached = collections.defaultdict(set)

    def trace(frame, event, value):
        if not frame.f_code.co_filename.startswith(str(KILL)):
            return None
        reached[frame.f_code.co_filename, frame.f_lineno].add(number)
        return trace

    for number in range(len(tests)):
        sys.settrace(trace)
        try:
            run(tests[number])
        finally:
            sys.settrace(None)
    return reached


def first_to_fail(mutant, functions, tests, numbers):
    """The number of the first of these tests that fails, or never ends, with the mutant in. None if all pass."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            mutant.put_in(functions)
            for number in numbers:
                os.write(writer, b"%d " % number)
                signal.setitimer(signal.ITIMER_PROF, ENDLESS_CPU_SECONDS)
                run(tests[number])
            os.write(writer, b"passed")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        words = pipe.read().split()
    os.waitpid(child, 0)
    if not words:
        raise RuntimeError(f"cannot make the mutant {mutant}")
    return None if words[-1] == "passed" else int(words[-1])


class Trial:
    def __init__(self, paths):
        self._paths, self.caught, self.total = paths, 0, 0

    def pytest_runtestloop(self, session):
        """In place of pytest's own loop."""
        if session.testsfailed:
            return None
        reached = lines_reached_by(session.items)
        for path in self._paths:
            self._try_module(path, session.items, reached)
        return True

    def _try_module(self, path, tests, reached):
        mutants, functions = mutants_of(path)
        gc.freeze()
        if (number := first_to_fail(Control(), functions, tests, range(len(tests)))) is not None:
            raise RuntimeError(f"{tests[number].nodeid} fails with no mutant in {path.name}")
        caught, last_caught = 0, {}
        for turn, mutant in enumerate(mutants):
            numbers = set().union(*(reached[str(path), line] for line in mutant.lines))
            # A test that has just caught a mutant is the likeliest to catch the next.
            in_order = sorted(numbers, key=lambda n: (-last_caught.get(n, -1), path.stem not in tests[n].path.name, n))
            if (number := first_to_fail(mutant, functions, tests, in_order)) is None:
                print(f"survived: {mutant}", flush=True)
            else:
                caught, last_caught[number] = caught + 1, turn
        print(f"{path.name}: caught {caught} of {len(mutants)}", flush=True)
        self.caught, self.total = self.caught + caught, self.total + len(mutants)


def main(names):
    deciding = {path.stem: path for path in sorted(KILL.glob("*.py")) if path.stem not in NOT_DECIDING}
    if unknown := set(names) - deciding.keys():
        sys.exit(f"{min(unknown)} is not one of {', '.join(deciding)}")
    trial = Trial([deciding[name] for name in names or deciding])
    options = ["-p", "no:cacheprovider", "--capture=no", "--assert=plain", "--quiet", "--quiet"]
    if pytest.main([*options, *TESTS], plugins=[trial]) or not trial.total:
        sys.exit("No figure: the tables fail with no mutant, or a mutant could not be made.")
    percent = 100 * trial.caught / trial.total
    print(
        f"The tables caught {trial.caught} of {trial.total} mutants: {percent:.1f}%. They must catch {LEAST_PERCENT}%."
    )
    sys.exit(percent < LEAST_PERCENT)


if __name__ == "__main__":
    main(sys.argv[1:])
