"""Settings as people type them."""

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis
from hypothesis import strategies as st

from gpuleash import settings

CLEAN = """\
Mode=audit
ReapAt=job
Scope=gpu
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
    "scope": "gpu",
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
    assert vars(settings.parse(TYPED[form])) == MEANING


@pytest.mark.parametrize("text", [b"", b"\n\n", b"# Mode=off", b"\xef\xbb\xbf"])
def test_an_empty_file_gives_the_defaults(text):
    chosen = settings.parse(text)
    assert (chosen.mode, chosen.reap_at, chosen.scope, chosen.unowned) == ("enforce", "step", "all", "report")
    assert (chosen.grace_seconds, chosen.kill_wait_seconds, chosen.metrics_file) == (30, 60, "")


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("GraceSecond=5", "Did you mean GraceSeconds?"),
        ("Colour=red", "Use one of: Mode,"),
        ("scope=all", "already set on line 1"),
        ("Mode=audti", "Did you mean audit?"),
        ("Mode=", "Use one of: enforce, audit, off"),
        ("Mode audit", "Add the ="),
        ('Mode="audit', 'Add " after'),
        ("GraceSeconds=30s", "with no unit"),
        ("GraceSeconds=-1", "Give 0 to 3600"),
        ("KillWaitSeconds=nan", "Give 0 to 3600"),
        ("ExemptUsers=ana ben", "with commas"),
        ("ExemptPrograms=Xorg", "starting with /"),
        ("LogFile=~/log", "starting with /"),
        ("Mode=\x1b[2J", "'\\x1b[2J'"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_likely_fix(line, fix):
    with pytest.raises(settings.SettingsError) as raised:
        settings.parse(f"Scope=gpu\r\n\r\n{line}\r\n".encode(), "/etc/x.conf")
    assert str(raised.value).startswith("/etc/x.conf, line 3: ")
    assert fix in str(raised.value)


@hypothesis(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([*(key.encode() for key in settings.KEYS), *(bytes([c]) for c in b"=\"'#\\\n, /\0\xff1")]))
)
def test_any_file_gives_settings_or_a_printable_error(pieces):
    try:
        assert settings.parse(b"".join(pieces)).mode == "enforce"
    except settings.SettingsError as error:
        assert str(error).isprintable()
