import re
from pathlib import Path

from gpuleash.report import metrics
from lab.product import CHECKOUT, call


def test_the_rules_pass_promtools_checks():
    assert "SUCCESS" in call("promtool", "check", "rules", "--lint-fatal", CHECKOUT / "packaging/prometheus/alerts.yml")


def test_the_rules_name_only_metrics_that_gpuleash_has():
    named = set(re.findall(r"gpuleash_\w+", (CHECKOUT / "packaging/prometheus/alerts.yml").read_text()))
    assert "gpuleash_leftover_holders" in named and named <= metrics.FAMILIES.keys()


def test_each_alert_fires_when_it_should_and_only_then():
    assert "SUCCESS" in call("promtool", "test", "rules", Path(__file__).with_name("alert_cases.yml"))
