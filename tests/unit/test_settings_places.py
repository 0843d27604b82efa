"""Which of the three places gives the settings."""

import pytest

from gpuleash.node import records, settings_file, slurmd


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A Slurm in a directory of its own, and an empty /etc/slurm and /run/gpuleash."""
    for name in ("etc", "slurm", "other", "run", "prefix/etc", "prefix/libexec/gpuleash"):
        (tmp_path / name).mkdir(0o755, parents=True)
    (tmp_path / "slurm/slurm.conf").write_text("ClusterName=c\n")
    (tmp_path / "other/slurm.conf").write_text("ClusterName=c\n")
    (tmp_path / "slurm/plugstack.conf").write_text(f"optional {tmp_path}/prefix/lib/gpuleash/spank_gpuleash.so\n")
    monkeypatch.setattr(settings_file, "PATH", f"{tmp_path}/etc/gpuleash.conf")
    monkeypatch.setattr(settings_file, "SLURM_DIRECTORIES", [f"{tmp_path}/etc"])
    monkeypatch.setattr(records, "ROOT", f"{tmp_path}/run")
    monkeypatch.setattr(slurmd, "pid", lambda: None)
    monkeypatch.setenv("SLURM_CONF", f"{tmp_path}/slurm/slurm.conf")
    return tmp_path


def test_the_first_file_that_exists_is_read_and_none_is_merged(site):
    assert (settings_file.load().mode, settings_file.stamp()) == ("enforce", "none")
    (site / "prefix/etc/gpuleash.conf").write_text("Mode=audit Scope=all")
    assert (settings_file.load().mode, settings_file.load().scope) == ("audit", "all")
    before = settings_file.stamp()
    (site / "slurm/gpuleash.conf").write_text("Mode=warn")
    assert (settings_file.load().mode, settings_file.load().scope) == ("warn", "gpu")
    assert settings_file.stamp() != before
    (site / "etc/gpuleash.conf").write_text("Mode=off")
    assert settings_file.load().mode == "off"


def test_a_broken_link_is_an_error_and_not_a_reason_to_read_the_next_file(site):
    (site / "prefix/etc/gpuleash.conf").write_text("Mode=enforce")
    (site / "slurm/gpuleash.conf").symlink_to("gone")
    with pytest.raises(settings_file.SettingsError, match="a symlink to a file that is missing"):
        settings_file.load()


def test_a_command_follows_the_slurm_conf_that_slurmd_gave_the_hooks(site, monkeypatch):
    records.write_node(1.0, "n1", f"{site}/other/slurm.conf", True)
    assert settings_file.candidates()[1] == f"{site}/other/gpuleash.conf"
    monkeypatch.setenv("SLURM_SCRIPT_CONTEXT", "prolog_slurmd")
    assert settings_file.candidates()[1] == f"{site}/slurm/gpuleash.conf"


def test_a_slurm_conf_that_a_user_can_write_does_not_choose_the_settings(site):
    (site / "slurm/slurm.conf").chmod(0o666)
    assert f"{site}/slurm/gpuleash.conf" not in settings_file.candidates()


def test_a_command_finds_the_prefix_by_a_link_to_the_epilog(site):
    (site / "slurm/plugstack.conf").unlink()
    (site / "prefix/libexec/gpuleash/epilog").touch()
    (site / "other/50-gpuleash").symlink_to(site / "prefix/libexec/gpuleash/epilog")
    (site / "slurm/slurm.conf").write_text(f"Epilog={site}/other/*\n")
    assert settings_file.candidates()[-1] == f"{site}/prefix/etc/gpuleash.conf"
