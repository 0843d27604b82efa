"""All that can do harm. docs/kill-rule.md has the rule in words."""
