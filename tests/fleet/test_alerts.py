from pathlib import Path

from lab.product import CHECKOUT, call


def test_the_rules_pass_promtools_checks():
    assert "SUCCESS" in call("promtool", "check", "rules", "--lint-fatal", CHECKOUT / "packaging/prometheus/alerts.yml")


def test_each_alert_fires_when_it_should_and_only_then():
    assert "SUCCESS" in call("promtool", "test", "rules", Path(__file__).with_name("alert_cases.yml"))
