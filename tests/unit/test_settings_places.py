"""Which of the places gives each setting."""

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


def test_each_key_comes_from_the_first_file_that_has_it(site):
    def loaded():
        chosen = settings_file.load()
        return chosen.mode, chosen.scope, chosen.metrics_file

    assert loaded() == ("enforce", "gpu", "")
    (site / "prefix/etc/gpuleash.conf").write_text("Mode=audit Scope=all")
    (site / "etc/gpuleash.conf").write_text("MetricsFile=/var/lib/leash.prom")
    assert loaded() == ("audit", "all", "/var/lib/leash.prom")
    assert settings_file.path_of_mode() == f"{site}/prefix/etc/gpuleash.conf"
    (site / "slurm/gpuleash.conf").write_text("Mode=warn")
    assert loaded() == ("warn", "all", "/var/lib/leash.prom")


def test_a_partitions_line_in_one_file_builds_on_the_keys_of_another(site):
    (site / "prefix/etc/gpuleash.conf").write_text("Mode=audit\nPartitionName=a GraceSeconds=5 Scope=all")
    (site / "etc/gpuleash.conf").write_text("PartitionName=a GraceSeconds=9")
    chosen = settings_file.load().of_partition("a")
    assert (chosen.mode, chosen.grace_seconds, chosen.scope) == ("audit", 9, "all")


def test_a_package_reads_what_make_install_wrote():
    assert settings_file.candidates("/usr")[-1] == "/usr/local/etc/gpuleash.conf"
    assert "/usr/local/etc/gpuleash.conf" not in settings_file.candidates("/opt/gpuleash")


def test_a_change_to_any_of_the_files_changes_the_stamps(site):
    (site / "etc/gpuleash.conf").write_text("Mode=off")
    before = settings_file.stamps(settings_file.candidates())
    (site / "prefix/etc/gpuleash.conf").write_text("ReapAt=job")
    assert settings_file.stamps(settings_file.candidates()) != before


def test_a_broken_link_is_an_error_and_not_a_reason_to_read_the_next_file(site):
    (site / "prefix/etc/gpuleash.conf").write_text("Mode=enforce")
    (site / "slurm/gpuleash.conf").symlink_to("gone")
    with pytest.raises(settings_file.SettingsError, match="a symlink to a file that is missing"):
        settings_file.load()


def test_a_command_follows_the_slurm_conf_that_slurmd_gave_the_hooks(site, monkeypatch):
    records.write_node(1.0, "n1", f"{site}/other/slurm.conf")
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
