"""Holds the settings that decide how tasks run, as plain data that a processor also stores."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Self
from zlib import crc32

from queued.domain.execution import HOOK_FLAGS, OutcomeKind, Policy, TaskRow
from queued.domain.limit import Limit, LimitValues
from queued.domain.rate import parse_rate
from queued.parsing.patterns import best_match, entry_for
from queued.parsing.windows import next_opening


class Category(NamedTuple):
    """Holds the settings of the `[categories]` entry that applies to a category."""

    pattern: str | None = None
    # If unset, it depends on the name: see `Rules.on_error`.
    on_error: str | None = None
    concurrency: int = 1
    windows: tuple[str, ...] = ()
    timezone: str = "UTC"
    rank: int = 0

    def opens_at(self, now: float) -> float:
        return next_opening(self.windows, self.timezone, now) if self.windows else now


Options = dict[str, Any]

_REMEMBERED_NAMES = 4096
_SUCCESS_OR_FAILURE = tuple(
    map(int, (OutcomeKind.RETURNED, OutcomeKind.FAILED_PERMANENTLY, OutcomeKind.RAISED))
)


@dataclass
class Rules:
    """Resolves the settings that apply to a category, and to a service within it."""

    defaults: Options = field(default_factory=dict)
    categories: dict[str, Options] = field(default_factory=dict)
    services: dict[str, Options] = field(default_factory=dict)
    limits: dict[str, Options] = field(default_factory=dict)
    # The routing keys of the events to send; none without a broker.
    events: list[str] = field(default_factory=list)
    # The models whose entry in `services` includes what their code declares.
    loaded: list[str] = field(default_factory=list)
    # By model, the hooks that a resident command has reported since it was loaded. They only
    # spare this processor work, so they are not stored.
    hooks: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._categories = {
            pattern: Category(pattern, **_only(Category._fields, options))
            for pattern, options in self.categories.items()
        }
        # A cycle asks several times about each of its lanes.
        self._pattern_of = lru_cache(_REMEMBERED_NAMES)(partial(best_match, self._categories))
        self._entry_of = lru_cache(_REMEMBERED_NAMES)(partial(entry_for, self.services))
        self._policies: dict[tuple[str | None, str | None], Policy] = {}
        self._limits: dict[str | None, Limit] = {
            name: Limit(
                name,
                parse_rate(options["rate"]) if "rate" in options else None,
                **_only(("running", "per"), options),
                rate_text=options.get("rate", ""),
                counts_running="running" in options,
                largest_chunk=self.largest_chunk(name),
            )
            for name, options in self.limits.items()
        }
        self.has_limits = bool(self._limits)
        self.has_chunks = any(each.get("chunk") for each in self.services.values())
        self.has_named_processors = any(each.get("processors") for each in self.services.values())
        entries = self._categories.values()
        self.ranks = sorted({0, *(entry.rank for entry in entries)}, reverse=True)
        self.has_concurrency = any(entry.concurrency > 1 for entry in entries)
        self.has_shared = any(section.get("shared") for section in self._sections())

    def category(self, name: str) -> Category:
        if not self._categories:
            return _PLAIN_CATEGORY
        pattern = self._pattern_of(name)
        return _PLAIN_CATEGORY if pattern is None else self._categories[pattern]

    def on_error(self, name: str) -> str:
        """Return what a failure means for a category: "continue", "wait" or "hold".

        A name with a colon stands for one thing, such as an order, whose changes must not swap.
        """
        category = self.category(name)
        return category.on_error or (
            "wait" if ":" in name and category.concurrency == 1 else "continue"
        )

    def is_blocked_by(self, name: str, status: str, run_at: float | None) -> bool:
        """Tell whether a task in this state, which has not succeeded, blocks its category."""
        on_error = self.on_error(name)
        if on_error != "wait":
            return on_error == "hold"
        # Neither a final error nor a snooze has a retry to come.
        return run_at is not None if status == "Error" else run_at is None

    def goes_on_after(self, first: TaskRow) -> tuple[int, ...]:
        """List the kinds of outcome after which a claim goes on, given its first task.

        A child's failure may fail its parent. And after a crash, an error that was not stored yet
        must not be repeated behind a transactional task that has committed.
        """
        if self.policy_for(first).chunk:
            goes_on = self.on_error(first.run_category) == "continue"
            return tuple(map(int, OutcomeKind)) if goes_on else _SUCCESS_OR_FAILURE[:1]
        on_error = "hold" if first.parent_id else self.on_error(first.run_category)
        if on_error == "continue":
            return _SUCCESS_OR_FAILURE
        is_final_passed = on_error == "wait" and not self.policy_for(first).transactional
        return _SUCCESS_OR_FAILURE[:2] if is_final_passed else _SUCCESS_OR_FAILURE[:1]

    def with_services_of(self, other: Self) -> Self:
        """Return these rules, with the services that only the other's processor has loaded."""
        theirs = {
            model: other.services[model] | self.services.get(model, {})
            for model in set(other.loaded).difference(self.loaded)
        }
        return replace(
            self, services=self.services | theirs, loaded=sorted({*self.loaded, *theirs})
        )

    def service_name(self, model: str) -> str | None:
        """Return the model if it is known, else the prefix that covers it, if any does."""
        return model if model in self.hooks else self._entry_of(model)

    def policy(self, model: str, category: Category) -> Policy:
        """Return the service's settings, else the category's, else the defaults."""
        key = (self.service_name(model), category.pattern)
        if key not in self._policies:
            layers = self.defaults | self.categories.get(category.pattern or "", {})
            layers |= self.services.get(self._entry_of(model) or "", {})
            if model in self.hooks:
                layers |= {flag: hook in self.hooks[model] for hook, flag in HOOK_FLAGS.items()}
            if layers.get("transactional") or layers.get("resident"):
                layers["shared"] = False
            for name in "limit", "processors":
                layers[name] = names_in(layers.get(name))
            self._policies[key] = Policy(**_only(Policy._fields, layers))
        return self._policies[key]

    def policy_in(self, model: str, name: str) -> Policy:
        """Return a service's policy in the category of this name."""
        pattern = self._pattern_of(name) if self._categories else None
        return self._policies.get((model, pattern)) or self.policy(model, self.category(name))

    def policy_for(self, row: TaskRow) -> Policy:
        return self.policy_in(row.model, row.run_category)

    def timeout_for(self, row: TaskRow) -> float | None:
        """Return the task's own timeout, or else that of its policy."""
        return row.timeout or self.policy_for(row).timeout

    def limit(self, name: str | None) -> Limit | None:
        return self._limits.get(name)

    def limits_with(self, values: Mapping[str, LimitValues]) -> dict[str, Limit]:
        """Return the limits by name, with the values that were set for them at run time."""
        return {
            each.name: each.with_values(values.get(each.name)) for each in self._limits.values()
        }

    def largest_chunk(self, limit: str) -> int:
        """Return how many categories one start under a limit may serve."""
        general = [self.defaults, *self.categories.values()]
        is_general = any(limit in names_in(each.get("limit")) for each in general)
        return max(
            (
                each.get("chunk") or 1
                for each in self.services.values()
                if is_general or limit in names_in(each.get("limit"))
            ),
            default=1,
        )

    def failure_handlers(self) -> list[str]:
        """List the services that any `on_failure` names."""
        return [each["on_failure"] for each in self._sections() if each.get("on_failure")]

    def _sections(self) -> list[Options]:
        return [self.defaults, *self.categories.values(), *self.services.values()]

    def disagreements(self, other: Self) -> list[str]:
        """List the sections that processors on one database should share, and do not."""
        return [
            f"[{section}.{name}]"
            for section, ours, theirs in (
                ("categories", self.categories, other.categories),
                ("limits", self._limits_by_name(), other._limits_by_name()),
            )
            for name in sorted({*ours, *theirs})
            if ours.get(name) != theirs.get(name)
        ]

    def _limits_by_name(self) -> dict[str, Any]:
        return {
            limit.name: limit._replace(rate_text="", largest_chunk=1)
            for limit in self._limits.values()
        }

    @cached_property
    def fingerprint(self) -> int:
        """Return a number that differs if the rules do."""
        return crc32(json.dumps(self._stored_form(), sort_keys=True).encode())

    def to_json(self) -> str:
        return self._json

    @cached_property
    def _json(self) -> str:
        return json.dumps(self._stored_form())

    def _stored_form(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "hooks"}

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Read the stored form, and ignore what a later release has added to it."""
        stored = json.loads(text)
        stored["limits"] = _stored_limits(stored)
        return cls(**_only(tuple(each.name for each in fields(cls)), stored))


_PLAIN_CATEGORY = Category()


def names_in(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return the value of a setting that is one name or several."""
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given or ()))


def _stored_limits(stored: Options) -> dict[str, Options]:
    """Return each limit's options. Up to 0.2.0, all but its rate were stored among the defaults."""
    limits: dict[str, Options] = stored["defaults"].pop("newer_fields", {}).get("newer_limits", {})
    for name, given in stored["limits"].items():
        limits[name] = limits.get(name, {}) | ({"rate": given} if isinstance(given, str) else given)
    return limits


def _only(names: tuple[str, ...], options: Options) -> Options:
    return {name: options[name] for name in names if name in options}
