"""Coefficients that follow a schedule."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl import plugins
from jaxrl.config.schema import Plugin, Schedule, checked_coefficient
from jaxrl.errors import JaxrlError


@dataclass(frozen=True)
class Ramp:
    schedule: Schedule
    steps: int  # of the run

    def __call__(self, done: Any) -> Any:
        """The value after `done` steps. That may be a traced array, so that no step compiles anew."""
        xp = done.__array_namespace__() if hasattr(done, "__array_namespace__") else np
        s = self.schedule
        progress = xp.clip((done - s.after) / max((s.until or self.steps) - 1 - s.after, 1), 0, 1)
        progress = (1 - xp.cos(math.pi * progress)) / 2 if s.shape == "cosine" else progress
        return s.start + (s.end - s.start) * progress


def coefficient(setting: Any, steps: int) -> float | Ramp:
    return Ramp(Schedule.model_validate(setting), steps) if isinstance(setting, dict) else setting


def value_at(coefficient: Any, done: Any) -> Any:
    return coefficient(done) if isinstance(coefficient, Ramp) else coefficient


def _is_schedule(option: Any) -> bool:
    return isinstance(option, dict) and any(type(option.get(end)) in (int, float) for end in ("from", "to"))


class Schedules:
    """Keeps plug-ins' scheduled options current: a function's keywords, or an object's attributes of those names."""

    def __init__(self, steps: int) -> None:
        self.steps, self.done = steps, 0
        self._followers: list[tuple[dict[str, Any], dict[str, Ramp]]] = []

    def ramps(self, plugin: Plugin, key: str) -> dict[str, Ramp]:
        """Its options that are schedules."""
        found = {}
        for name, option in plugin.options.items():
            if _is_schedule(option):
                try:
                    found[name] = Ramp(Schedule.model_validate(checked_coefficient(option)), self.steps)
                except ValueError as error:
                    raise JaxrlError(f"{key}.{name}: {error}.") from None
        return found

    def resolve(self, plugin: Plugin, builtins: Mapping[str, Any], key: str) -> Any:
        ramps = self.ramps(plugin, key)
        starts = {name: float(ramp(0)) for name, ramp in ramps.items()}
        part = plugins.resolve(plugin.model_copy(update=starts), builtins, key)
        if ramps:
            options = part.keywords if isinstance(part, functools.partial) else vars(part)
            if fixed := ramps.keys() - options.keys():
                raise JaxrlError(
                    f"{key}.{min(fixed)} cannot follow a schedule: it has no attribute of that name."
                )
            self._followers.append((options, ramps))
        return part

    def advance(self, done: int) -> None:
        self.done = done
        for options, ramps in self._followers:
            options |= {name: float(ramp(done)) for name, ramp in ramps.items()}
