"""Settings as people type them."""

import os

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis
from hypothesis import strategies as st

from gpuleash import settings
from gpuleash.model import Site

KEYS = [f"{key}=".encode() for key in settings.SPELLINGS]
CLEAN = """\
Mode=audit
ReapAt=job
Scope=all
Unowned=reap
ExemptUsers=ana,6002
ExemptPrograms=/usr/bin/Xorg,/opt/my tools/a#b
GraceSeconds=7
KillWaitSeconds=0.5
LogFile=/var/log/Leash.jsonl
MetricsFile=/var/lib/leash.prom
""".replace("/opt/my tools/a#b", '"/opt/my tools/a#b"')
MEANING = {
    "mode": "audit",
    "reap_at": "job",
    "scope": "all",
    "unowned": "reap",
    "exempt_users": ("ana", "6002"),
    "exempt_programs": ("/usr/bin/Xorg", "/opt/my tools/a#b"),
    "grace_seconds": 7,
    "kill_wait_seconds": 0.5,
    "log_file": "/var/log/Leash.jsonl",
    "metrics_file": "/var/lib/leash.prom",
}


def each_line(change):
    return "".join(change(*line.split("=", 1)) + "\n" for line in CLEAN.splitlines()).encode()


TYPED = {
    "clean": CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "no last newline": CLEAN.strip().encode(),
    "one line": CLEAN.replace("\n", " ").encode(),
    "continued": CLEAN.replace(",", ",\\\n    ").encode(),
    "continued with no space": CLEAN.replace("\n", "\\\n").encode(),
    "continued and indented": CLEAN.replace("\n", "\\\n\t").encode(),
    "pasted from a web page": CLEAN.replace("ana", "ana\u200b").replace("=", "\xa0=").encode(),
    "lower-case keys": each_line(lambda key, value: f"{key.lower()}={value}"),
    "upper case": each_line(lambda key, value: f"{key.upper()}={value.upper() if value.isalpha() else value}"),
    "spaces": each_line(lambda key, value: f"\t{key} = {value.replace(',', ' , ')}  "),
    "double quotes": each_line(lambda key, value: f"{key}={value}" if '"' in value else f'{key}="{value}"'),
    "single quotes": each_line(lambda key, value: f"{key}={value}" if '"' in value else f"{key}='{value}'"),
    "comments": each_line(lambda key, value: f"# Mode=off\n\n{key}={value} # ana's = \"idea"),
    "a comment in Latin-1": b"# Zo\xeb\n" + CLEAN.encode(),
}


@pytest.mark.parametrize("form", TYPED)
def test_each_form_means_the_same(form):
    assert settings.parse(TYPED[form]) == settings.Settings(**MEANING)


@pytest.mark.parametrize("text", [b"", b"\n\n", b"# Mode=off", b"\xef\xbb\xbf"])
def test_an_empty_file_gives_the_defaults(text):
    chosen = settings.parse(text)
    assert (chosen.mode, chosen.reap_at, chosen.scope, chosen.unowned) == ("enforce", "step", "gpu", "report")
    assert (chosen.grace_seconds, chosen.kill_wait_seconds, chosen.metrics_file) == (30, 60, "")


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("GraceSecond=5", "Did you mean GraceSeconds?"),
        ("Colour=red", "Use one of: Mode,"),
        ("scope=all", "already set on line 1"),
        ("Mode=audti", "Did you mean audit?"),
        ("Mode=", "Use one of: enforce, warn, audit, off"),
        ("Mode audit", "Add the ="),
        ('Mode="audit', 'Add " after'),
        ("GraceSeconds=30s", "with no unit"),
        ("GraceSeconds=-1", "Give 0 to 3600"),
        ("KillWaitSeconds=nan", "Give 0 to 3600"),
        ("ExemptUsers=ana ben", "with commas"),
        ("ExemptPrograms=Xorg", "starting with /"),
        ("ExemptUsers=svc-*", "whole names, uids or @group"),
        ("ExemptUsers=ana,svc[1-3]", "whole names"),
        ("ExemptUsers=[ana, ben", "whole names"),
        ("ExemptUsers={ana,ben}", "whole names"),
        ("ExemptUsers=%staff", "@group"),
        ("ExemptUsers=@", "@group"),
        ("ExemptUsers=1000-1999", "whole names"),
        ("ExemptUsers=ana,Mode=audit", "whole names"),
        ("ExemptUsers=ana:ben", "with commas"),
        ("ExemptPrograms=/bin/a:/bin/b", "with commas"),
        ("ExemptPrograms=/opt/*/bin/serve", "no pattern"),
        ("ExemptPrograms=/bin/python3.[0-9]", "no pattern"),
        ("Devices=renderD*", "starting with /"),
        ("Devices=/dev/dri/renderD[128-135]", "Use *"),
        ("Drain=never", "Use one of: yes, no"),
        ("Partition=serve Mode=audit", "Did you mean PartitionName?"),
        ("PartitionName=serve", "on the same line"),
        ("PartitionName=a,b Mode=off", "its own line"),
        ("PartitionName=DEFAULT Mode=off", "leave PartitionName= out"),
        ("PartitionName=serve LogFile=/a", "for a whole node"),
        ("PartitionName=serve MetricsFile=/a", "for a whole node"),
        ("PartitionName=serve Devices=/dev/a", "for a whole node"),
        ("PartitionName=serve Mode=off Mode=audit", "already set on line 3"),
        ("Mode=audit NodeName=elsewhere", "must start its line"),
        ("NodeName=a PartitionName=b Mode=off", "only one of"),
        ("NodeName=elsewhere Mode=audti", "Did you mean audit?"),
        ("NodeName=gpu* Mode=off", "as in slurm.conf"),
        ("NodeName=gpu[1-4 Mode=off", "not closed"),
        ("NodeName=gpu[4-1] Mode=off", "not a range"),
        ("NodeName=gpu[1-] Mode=off", "not a range"),
        ("NodeName=gpu1 gpu2 Mode=off", "as in slurm.conf"),
        ("LogFile=~/log", "starting with /"),
        ("LogFile=/var/log/x the log", "text after its path"),
        ("LogFile=/var/log/x ; see docs/log.md", "text after its path"),
        ("LogFile=/var/log/x,Mode=audit", "text after its path"),
        ("LogFile=/var/log/x Mode: audit", "text after its path"),
        ("LogFile=/var/log/x Grace_Seconds=9", "text after its path"),
        ("MetricsFile=/var/x.prom;", "text after its path"),
        ("ExemptPrograms=/usr/bin/Xorg (the desktop),/bin/sleep", "text after its path"),
        ("ExemptPrograms=/usr/bin/python3 serve.py", "text after its path"),
        ("ExemptPrograms=/bin/a\t/bin/b", "text after its path"),
        ("Devices=/dev/accel* TPUs", "text after its path"),
        (r"ExemptPrograms=/opt/a\#b", "in quotes"),
        ("Mode=\x1b[2J", "'\\x1b[2J'"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_likely_fix(line, fix):
    with pytest.raises(settings.SettingsError) as raised:
        settings.parse(f"Scope=gpu\r\n\r\n{line}\r\n".encode(), "/etc/x.conf")
    assert str(raised.value).startswith("/etc/x.conf, line 3: ")
    assert fix in str(raised.value)


@hypothesis(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*KEYS, *(bytes([c]) for c in b"=\"'#\\\n, /\0\xff1[]-@")])))
def test_any_file_gives_settings_or_a_printable_error(pieces):
    try:
        assert settings.parse(b"".join(pieces)).mode == "enforce"
    except settings.SettingsError as error:
        assert str(error).isprintable()


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("Mode=warn ReapAt=rank Unowned=adopt", {"mode": "warn", "reap_at": "rank", "unowned": "adopt"}),
        ("Drain=No", {"drain": False}),
        ("Drain=False", {"drain": False}),
        ("Drain=yes", {}),
        ("Devices=/dev/dri/renderD*, /dev/accel[0-7]", {"devices": ("/dev/dri/renderD*", "/dev/accel[0-7]")}),
        ("ExemptUsers=[ana, @serving]", {"exempt_users": ("ana", "@serving")}),
        ("ExemptUsers=['ana', 'ben']", {"exempt_users": ("ana", "ben")}),
        ("ExemptUsers=[]", {}),
        (r"ExemptUsers=AD\ana,o'b@x.org,pc$,svc-1", {"exempt_users": (r"AD\ana", "o'b@x.org", "pc$", "svc-1")}),
        ("ExemptPrograms=/bin/[,/opt/[old]/a", {"exempt_programs": ("/bin/[", "/opt/[old]/a")}),
        ("LogFile=/%n/a=%d MetricsFile=/%n.prom", {"log_file": "/gpu7/a=%d", "metrics_file": "/gpu7.prom"}),
    ],
)
def test_a_value_is_read_as_meant(line, meaning):
    assert settings.parse(line.encode(), node="gpu7") == settings.Settings(**meaning)


def test_a_path_with_a_space_needs_quotes_unless_it_is_there(tmp_path):
    text = f"LogFile={tmp_path}/my logs/x\nExemptPrograms={tmp_path}/my logs/a b".encode()
    with pytest.raises(settings.SettingsError, match=r"line 1: .* in quotes"):
        settings.parse(text)
    assert settings.parse(b'LogFile="/my logs/a b"').log_file == "/my logs/a b"
    (tmp_path / "my logs").mkdir()
    (tmp_path / "my logs/a b").touch()
    assert settings.parse(text).exempt_programs == (f"{tmp_path}/my logs/a b",)


def test_a_line_indented_under_a_partitions_is_not_taken_for_a_general_one():
    with pytest.raises(settings.SettingsError, match="line 2: this line is indented"):
        settings.parse(b"PartitionName=a Scope=gpu\n  ReapAt=rank")
    assert settings.parse(b"PartitionName=a Scope=gpu \\\n  ReapAt=rank").partitions["a"].reap_at == "rank"
    assert settings.parse(b"  PartitionName=a Scope=gpu\n  ReapAt=rank").reap_at == "rank"


def test_a_job_submitted_to_several_partitions_gets_the_gentlest_of_those():
    chosen = settings.parse(b"PartitionName=a Mode=warn\nPartitionName=b GraceSeconds=90\nPartitionName=c Mode=off")
    assert chosen.of_partition("a,b") == settings.Settings(mode="warn", grace_seconds=90)
    assert chosen.of_partition("other,b") == settings.Settings(grace_seconds=90)


def test_settings_are_equal_only_if_every_partition_is():
    assert settings.parse(b"PartitionName=a Mode=off") == settings.parse(b"partitionname = a  mode = OFF")
    assert settings.parse(b"PartitionName=a Mode=off") != settings.parse(b"PartitionName=a Mode=audit")
    assert settings.Settings() == settings.Settings(mode="enforce") != settings.Settings(drain=False)


def test_an_unset_kill_wait_is_slurms_unkillable_step_timeout_and_at_least_60():
    sites = [Site(unkillable_timeout=seconds) for seconds in (5, 300)]
    assert [settings.parse(b"", site=site).kill_wait_seconds for site in sites] == [60, 300]
    assert settings.parse(b"KillWaitSeconds=7", site=sites[1]).kill_wait_seconds == 7


def test_an_unset_grace_is_slurms_and_at_least_30():
    assert [settings.parse(b"", site=Site(kill_wait=wait)).grace_seconds for wait in (5, 90)] == [30, 90]
    chosen = settings.parse(b"PartitionName=a GraceSeconds=2\nPartitionName=b Mode=off", site=Site(kill_wait=90))
    assert [chosen.of_partition(name).grace_seconds for name in "abc"] == [2, 90, 90]


@pytest.mark.parametrize(
    ("hostlist", "inside", "outside"),
    [
        ("gpu1", "gpu1", "gpu10 gpu xgpu1"),
        ("gpu[08-10,12], login", "gpu08 gpu10 gpu12 login", "gpu8 gpu11 gpu010 gpu login1"),
        ("gpu[8-10]", "gpu8 gpu10", "gpu08 gpu1"),
        ("r[1-2]-n[01-16].ib", "r2-n16.ib", "r3-n01.ib r1-n01"),
        ("n[1-20][1-3]", "n11 n203", "n14 n1"),
        ("n[0-999999999999999]", "n0 n123456789012", "n m1"),
    ],
)
def test_a_nodes_line_holds_only_on_its_nodes(hostlist, inside, outside):
    text = f"NodeName={hostlist} Mode=audit\nMode=warn".encode()
    assert {settings.parse(text, node=node).mode for node in inside.split()} == {"audit"}
    assert {settings.parse(text, node=node).mode for node in outside.split()} == {"warn"}


def test_the_later_of_two_lines_for_a_node_holds():
    text = b"NodeName=n[1-9] Mode=audit Scope=all\nNodeName=n5 Mode=enforce"
    assert settings.parse(text, node="n5").but(hostlists=()) == settings.Settings(scope="all")


def test_the_nodes_name_is_slurms_or_else_the_hosts(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "gpu7")
    assert settings.parse(b"LogFile=/%n").log_file == "/gpu7"
    monkeypatch.delenv("SLURMD_NODENAME")
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(["", "pod-3.example.org", "", "", ""]))
    assert settings.parse(b"LogFile=/%n").log_file == "/pod-3"


def test_a_partition_has_its_own_settings_over_the_general_ones():
    chosen = settings.parse(b"PartitionName=debug Mode=enforce ExemptUsers=ben\nMode=audit Scope=all ExemptUsers=ana")
    assert chosen.of_partition("debug") == settings.Settings(scope="all", exempt_users=("ben",))
    assert chosen.of_partition("other") is chosen and chosen.mode == "audit"


def test_where_a_node_and_a_partition_disagree_the_gentler_holds():
    text = b"NodeName=n1 Mode=off GraceSeconds=1 Scope=gpu\nPartitionName=a Mode=enforce GraceSeconds=9"
    assert settings.parse(text, node="n1").partitions == {
        "a": settings.Settings(mode="off", grace_seconds=9, scope="gpu")
    }


def test_an_unknown_partition_gets_the_gentlest_of_all():
    text = b"""ReapAt=rank Unowned=reap ExemptUsers=ana LogFile=/log
        PartitionName=a Mode=warn ReapAt=job ExemptUsers=@b GraceSeconds=90 KillWaitSeconds=1
        PartitionName=b Mode=audit Scope=gpu Unowned=adopt ExemptPrograms=/b Drain=no"""
    blend = b"""Mode=audit ReapAt=job Scope=gpu Unowned=adopt ExemptUsers=ana,@b ExemptPrograms=/b
        GraceSeconds=90 Drain=no LogFile=/log"""
    assert settings.parse(text).of_partition(None) == settings.parse(blend)


def test_an_error_is_logged_where_this_nodes_good_lines_say():
    with pytest.raises(settings.SettingsError) as raised:
        settings.parse(b"Mod=off\nNodeName=n1 Scop=gpu LogFile=/%n.log\nNodeName=n2 LogFile=/other", node="n1")
    assert raised.value.log_file == "/n1.log"


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", "x"),
        ("Mode=", "x"),
        ("Mode='' ", "x"),
        ("Mode=", "="),
        ("", "Mod=x\n"),
        ("", "Mod=x "),
        ("ExemptUsers=", "a,\\\n"),
        ("NodeName=n", "[1-9]"),
        ("NodeName=n[", "1"),
    ],
)
def test_a_megabyte_of_nonsense_gets_a_short_error(start, repeated):
    """In quadratic time, these would run into the test's time limit."""
    text = start + repeated * (1_000_000 // len(repeated)) + ";"
    with pytest.raises(settings.SettingsError) as raised:
        settings.parse(text.encode())
    assert len(str(raised.value)) < 400


def test_a_long_list_is_read_up_to_the_stated_size():
    names = tuple(f"user{number}" for number in range(80_000))
    assert settings.parse(f"ExemptUsers={','.join(names)}".encode()).exempt_users == names
    with pytest.raises(settings.SettingsError, match="larger than 1048576 bytes"):
        settings.parse(b"#" * (settings.MOST_BYTES + 1))
