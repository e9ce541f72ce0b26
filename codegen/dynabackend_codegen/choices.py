"""The one door through which every choice of a plan or a schedule passes.

Each choice has a name, the value that the cost model prefers, and the values that are legal. A
policy picks among them, so a tuner, a test or the fuzzer can only ever build a legal schedule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

Value = TypeVar("Value")
# It takes the name, the preferred value, and a function that lists the legal values.
Policy = Callable[[str, Any, Callable[[], Iterable[Any]]], Any]


class IllegalChoice(ValueError):
    """A supplied schedule names a choice that does not exist, or a value that it cannot take."""


def by_cost(name: str, preferred: Value, legal: Callable[[], Iterable[Value]]) -> Value:
    """Take what the cost model prefers. This is the policy that users get."""
    return preferred


@dataclass(frozen=True, eq=False)
class Supplied:
    """A policy that takes the given values, as they print, and the preferred ones elsewhere."""

    values: Mapping[str, str]

    def __call__(self, name: str, preferred: Value, legal: Callable[[], Iterable[Value]]) -> Value:
        if self.values.get(name, str(preferred)) == str(preferred):
            return preferred
        options = {str(option): option for option in (preferred, *legal())}
        if self.values[name] not in options:
            raise IllegalChoice(
                f"{name} cannot be {self.values[name]}; it can be {' or '.join(options)}"
            )
        return options[self.values[name]]


@dataclass(frozen=True)
class Choices:
    """Asks a policy for each choice, and records the answers by name."""

    policy: Policy = by_cost
    prefix: str = ""
    made: dict[str, Any] = field(default_factory=dict)
    legal: dict[str, Callable[[], Iterable[Any]]] = field(default_factory=dict)

    def take(self, name: str, preferred: Value, legal: Callable[[], Iterable[Value]]) -> Value:
        name = self.prefix + name
        self.made[name], self.legal[name] = self.policy(name, preferred, legal), legal
        return self.made[name]

    def flag(self, name: str, preferred: bool) -> bool:
        return self.take(name, preferred, lambda: (False, True))

    def require(self, names: Iterable[str]) -> None:
        """Raise `IllegalChoice` unless each of `names` is a choice that was made."""
        if unknown := set(names) - self.made.keys():
            raise IllegalChoice(
                f"the schedule has no choice {min(unknown)}; it has {', '.join(self.made)}"
            )

    def within(self, scope: str) -> Choices:
        return Choices(self.policy, f"{self.prefix}{scope}.", self.made, self.legal)

    @property
    def printed(self) -> dict[str, str]:
        """The choices as `Supplied` takes them."""
        return {name: str(value) for name, value in self.made.items()}
