"""The one door through which every choice of a plan or a schedule passes.

Each choice has a name, a default, and the values that are legal. A plan's defaults come from
estimates, and a schedule's from its target's rules. A policy picks among the legal values, so a
tuner, a test or the fuzzer can only ever build a legal schedule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
# It takes the name, the default, and a function that lists the legal values.
Policy = Callable[[str, Any, Callable[[], Iterable[Any]]], Any]
# Values by name, as they print. A choice that is left out takes its default.
Config = Mapping[str, str]


class IllegalChoice(ValueError):
    """A config names a choice that does not exist, or a value that it cannot take."""


def by_cost(name: str, default: Value, legal: Callable[[], Iterable[Value]]) -> Value:
    """Take the default. This is the policy that users get."""
    return default


@dataclass(frozen=True)
class Supplied:
    """A policy that takes a config's values where they are legal, and defaults elsewhere.

    One config may so serve sizes at which other values are legal. `Space.build` is strict.
    """

    values: Config

    def __hash__(self) -> int:
        return hash(frozenset(self.values.items()))

    def __call__(self, name: str, default: Value, legal: Callable[[], Iterable[Value]]) -> Value:
        wanted = self.values.get(name, str(default))
        options = () if wanted == str(default) else legal()
        return next((option for option in options if str(option) == wanted), default)


@dataclass(frozen=True)
class Choices:
    """Asks a policy for each choice, and records the answers by name."""

    policy: Policy = by_cost
    prefix: str = ""
    made: dict[str, Any] = field(default_factory=dict)
    legal: dict[str, Callable[[], Iterable[Any]]] = field(default_factory=dict)
    # A stage may be planned again once some work has left it, and then be given other defaults.
    unsettled: set[str] = field(default_factory=set)

    def take(self, name: str, default: Value, legal: Callable[[], Iterable[Value]]) -> Value:
        name = self.prefix + name
        value = self.policy(name, default, legal)
        if self.made.get(name, value) != value:
            self.unsettled.add(name)
        self.made[name], self.legal[name] = value, legal
        return value

    def flag(self, name: str, default: bool) -> bool:
        return self.take(name, default, lambda: (False, True))

    def within(self, scope: str) -> Choices:
        return replace(self, prefix=f"{self.prefix}{scope}.")

    @property
    def printed(self) -> dict[str, str]:
        """The config that gives these choices again."""
        return {name: str(x) for name, x in self.made.items() if name not in self.unsettled}


Schedule = TypeVar("Schedule", bound=Any)  # it has `choices`


@dataclass(frozen=True)
class Space(Generic[Schedule]):
    """All the schedules of one kernel on one target."""

    choose: Callable[[Policy], Schedule]
    kinds: Sequence[str]  # the parts of names that mark choices worth timing, weightiest first

    def default(self) -> Config:
        return self.choose(by_cost).choices.printed

    def build(self, config: Config) -> Schedule:
        """Return the schedule of `config`, or raise `IllegalChoice` if there is none."""
        schedule = self.choose(Supplied(config))
        made, legal = schedule.choices.made, schedule.choices.legal
        for name, value in config.items():
            if name not in made:
                raise IllegalChoice(f"the schedule has no choice {name}; it has {', '.join(made)}")
            if value != str(made[name]):
                options = dict.fromkeys(map(str, (made[name], *legal[name]())))
                raise IllegalChoice(f"{name} cannot be {value}; it can be {' or '.join(options)}")
        return schedule

    def check(self, config: Config) -> str | None:
        """Return why `config` is illegal, or None if it is legal."""
        try:
            self.build(config)
        except IllegalChoice as reason:
            return str(reason)
        return None

    def neighbours(self, config: Config) -> Iterator[Config]:
        """Yield the legal configs in which one choice has moved to the next of its values."""
        choices = self.build(config).choices
        for kind in self.kinds:
            for name in (name for name in choices.made if kind in name.split(".")):
                value, legal = choices.made[name], list(choices.legal[name]())
                place = legal.index(value) if value in legal else 0
                for other in legal[max(place - 1, 0) : place + 2]:
                    changed = {**config, name: str(other)}
                    if other != value and self.check(changed) is None:
                        yield changed
