"""Declaring scenarios, and finding those in `benchmarks/scenarios/`."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks import scenarios
from benchmarks.harness.bench import Bench
from benchmarks.harness.figures import Figure

Measure = Callable[[Bench], Iterable[Figure]]


@dataclass(frozen=True)
class Scenario:
    name: str
    summary: str
    measure: Measure
    seconds: int  # roughly, at full size on two cores
    runs: int  # per median


def scenario(name: str, *, seconds: int, runs: int = 1) -> Callable[[Measure], Scenario]:
    """Declare a function that yields figures. The first line of its docstring is its summary."""

    def declare(measure: Measure) -> Scenario:
        summary = (inspect.getdoc(measure) or name).split("\n")[0]
        return Scenario(name, summary, measure, seconds, runs)

    return declare


def discover() -> dict[str, Scenario]:
    """Every scenario by name, those of modules with a lower `ORDER` first."""
    found = pkgutil.iter_modules(scenarios.__path__, f"{scenarios.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    modules.sort(key=lambda module: getattr(module, "ORDER", float("inf")))
    return {
        value.name: value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, Scenario)
    }
