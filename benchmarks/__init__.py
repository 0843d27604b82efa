"""Measurements on the lab's real clusters. docs/performance.md has the figures."""
