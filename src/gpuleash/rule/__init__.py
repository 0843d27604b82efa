"""The four questions, as pure functions. docs/kill-rule.md has them in words."""
