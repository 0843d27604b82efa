"""Figures and names as the report's text gives them."""

from __future__ import annotations

from gpuleash.cli.report.fields import Document

MOST_LISTED = 3


def hours(gpu_hours: float) -> str:
    return "<0.01" if 0 < gpu_hours < 0.01 else f"{gpu_hours:.2f}"


def user(row: Document) -> object:
    return row["user"] or row["uid"]


def job(row: Document) -> object:
    return row["array"] or row["job"]


def listed(names: list[str]) -> str:
    first = ", ".join(names[:MOST_LISTED])
    return f"{first} and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else first


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
