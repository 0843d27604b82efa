"""Whom each way of writing ExemptUsers means. The real accounts are root, and uid 6001, which no directory knows."""

import pytest

from gpuleash.scan.exemptions import Exemptions
from lab.scene import process, scene, step

NO_SUCH_PID = 2**22 + 1

# The process's uid and gid, Slurm's name for its user, the entry, and whether it means that user. None: unknown.
TABLE = {
    "a name": (0, 0, "", "root", True),
    "another's name": (6001, 6001, "", "root", False),
    "a uid": (6001, 6001, "", "6001", True),
    "another's uid": (6001, 6001, "", "6002", False),
    "a primary group": (0, 6001, "", "@root", True),
    "another's group": (6001, 6001, "", "@root", False),
    "a gid that has no name": (6001, 7000, "", "@7000", True),
    "another gid": (6001, 6001, "", "@7000", False),
    "a name that is gone, beside a user who is known": (0, 0, "", "no-such-user", False),
    "a name that only Slurm knows": (6001, 6001, "no-such-user", "no-such-user", True),
    "another's, where Slurm knows the user": (6001, 6001, "ana", "no-such-user", False),
    "a name, where nobody knows the user": (6001, 6001, "", "no-such-user", None),
    "a group, where nobody knows it or the user": (6001, 6001, "ana", "@no-such-group", None),
}


@pytest.mark.parametrize("name", TABLE)
def test_whom_an_entry_means(name):
    uid, gid, user, entry, expected = TABLE[name]
    snapshot = scene(
        process(NO_SUCH_PID, uid=uid, gid=gid), step(uid=uid, user=user), settings={"exempt_users": (entry,)}
    )
    assert Exemptions(lambda notice: None).add_to(snapshot).exempt_as == {uid: {entry: expected}}
