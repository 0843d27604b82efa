"""The records that the rule reads cannot be changed, and a misspelt field is an error."""

import pytest

from gpuleash import model
from lab.scene import GPU1, process, scene

RECORDS = [each for each in model.Frozen.__subclasses__() if each.__module__ == model.__name__]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.__name__)
def test_a_record_refuses_an_unknown_field(record):
    with pytest.raises(TypeError, match="has no field devcies"):
        record(devcies=GPU1)


def test_a_copy_refuses_an_unknown_field():
    with pytest.raises(TypeError, match="a Process has no field devcies"):
        process().but(devcies=GPU1)


def test_a_snapshot_cannot_be_changed():
    with pytest.raises(AttributeError, match="frozen"):
        scene(process()).processes[100].devices = GPU1
