"""What `install --mode` makes of the file that is there."""

import pytest

from gpuleash.cli.install import InstallError, first_settings


@pytest.mark.parametrize(
    ("before", "kept"),
    [
        (b"Mode=audit\nScope=gpu\n", b"Scope=gpu\n"),
        (b"# Ours.\r\n  mode = AUDIT\r\nExemptUsers=ana\r\n", b"# Ours.\r\nExemptUsers=ana\r\n"),
        (b"Mode=audit Scope=all Drain=no # since May", b"Scope=all Drain=no # since May"),
        (b"PartitionName=a Mode=off\n", b"PartitionName=a Mode=off\n"),
        (b"PartitionName=a \\\r\n  Mode=off\r\nDrain=no", b"PartitionName=a \\\r\n  Mode=off\r\nDrain=no"),
        (b"PartitionName=a \\ # why\nMode=off\nDrain=no", b"PartitionName=a \\ # why\nMode=off\nDrain=no"),
    ],
)
def test_the_admins_other_settings_stay(tmp_path, before, kept):
    (tmp_path / "conf").write_bytes(before)
    assert first_settings.with_mode(tmp_path / "conf", "warn") == b"Mode=warn\n" + kept


@pytest.mark.parametrize("before", [b"Drain=no Mode=audit", b"Mode=audit \\\nDrain=no", "Drain=no".encode("utf-16")])
def test_a_file_that_cannot_be_kept_as_it_is_meant_is_refused(tmp_path, before):
    (tmp_path / "conf").write_bytes(before)
    with pytest.raises(InstallError, match="Set Mode there by hand"):
        first_settings.with_mode(tmp_path / "conf", "warn")
