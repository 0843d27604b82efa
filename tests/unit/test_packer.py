"""What the hooks import is compiled leaner than its source, and has to behave the same."""

import marshal
import traceback
from pathlib import Path

import pytest

from gpuleash.cli.install import packer

SOURCE = '''"""For readers."""

from __future__ import annotations


class Record:
    field: OnlyMypyKnows = 3


def fail(record: OnlyMypyKnows, *, times: int = 2) -> NorThis:
    raise ValueError(record.field * times)
'''


@pytest.fixture
def module(tmp_path):
    (tmp_path / "module.py").write_text(SOURCE)
    names = {}
    exec(marshal.loads(packer.compile_lean(tmp_path / "module.py", Path("/opt/module.py"))), names)
    return names


def test_a_record_keeps_its_fields_and_their_types_are_not_looked_up(module):
    assert module["Record"].__annotations__ == {"field": "OnlyMypyKnows"}


def test_a_traceback_names_the_installed_source_and_its_line(module):
    with pytest.raises(ValueError, match=r"^6$") as raised:
        module["fail"](module["Record"]())
    frame = traceback.extract_tb(raised.tb)[-1]
    assert (frame.filename, frame.lineno) == ("/opt/module.py", len(SOURCE.splitlines()))


def test_what_only_readers_need_is_left_out(module):
    assert not {"__doc__", "annotations"} & module.keys()
    assert module["fail"].__annotations__ == {}
