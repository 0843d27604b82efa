"""The fields of a logged event, checked. Each of these raises one of DAMAGE for a line that cannot be believed."""

from __future__ import annotations

from typing import Any, TypeVar

DAMAGE = (ValueError, KeyError, TypeError, OverflowError, RecursionError)
MOST_SECONDS = 1e10

Document = dict[str, Any]  # docs/commands.md lists the fields.
Value = TypeVar("Value")


def typed(value: object, kind: type[Value]) -> Value:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(kind)
    return value


def optional(value: object, kind: type[Value]) -> Value | None:
    return None if value is None else typed(value, kind)


def answer(value: object) -> bool | None:
    if value is not None and not isinstance(value, bool):
        raise TypeError(bool)
    return value


def count(value: object) -> int:
    if not 0 <= (number := typed(value, int)) < 1 << 63:
        raise ValueError(number)
    return number


def counts(value: object) -> list[int]:
    return [count(number) for number in typed(value, list)]


def by_gpu(value: object) -> dict[int, int]:
    return {count(int(gpu)): count(mib) for gpu, mib in typed(value, dict).items()}


def seconds(value: object) -> float:
    if not 0 <= (number := value if isinstance(value, float) else count(value)) < MOST_SECONDS:
        raise ValueError(number)
    return number
