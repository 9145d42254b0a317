"""A method is a composition of plug-ins."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxrl.algorithms.advantages import ADVANTAGES, COMPARING
from jaxrl.algorithms.aggregations import AGGREGATIONS
from jaxrl.algorithms.batch import Batch, with_critic
from jaxrl.algorithms.corrections import CORRECTIONS, truncated
from jaxrl.algorithms.episode_losses import EPISODE_LOSSES
from jaxrl.algorithms.filters import FILTERS
from jaxrl.algorithms.kl import ESTIMATORS, PENALTIES
from jaxrl.algorithms.losses import LOSSES
from jaxrl.algorithms.objective import Objective
from jaxrl.algorithms.transforms import TRANSFORMS
from jaxrl.config.schema import Algorithm, Plugin, Rollout
from jaxrl.episodes import Group
from jaxrl.errors import JaxrlError
from jaxrl.plugins import resolve
from jaxrl.schedules import Schedules, coefficient

_ON_PAIRS = ("dpo", "cpl", "bradley-terry")


@dataclass(frozen=True)
class Method:
    transforms: list[Callable[[list[Group]], list[Group]]]
    penalty: Callable[[Batch], np.ndarray] | None
    advantage: Callable[[Batch], Any]
    filters: list[Callable[[Batch, np.ndarray], np.ndarray]]
    aggregation: Callable[[Batch], np.ndarray]
    objective: Objective
    updates: int
    epochs: int
    schedules: Schedules

    @property
    def needs_reference(self) -> bool:
        return self.objective.needs_reference or self.penalty is not None

    @property
    def needs_critic(self) -> bool:
        return with_critic.is_on(self.advantage)


def build_method(settings: Algorithm, rollout: Rollout, steps: int = 1) -> Method:
    _check(settings, rollout)
    schedules = Schedules(steps)

    def on_host(plugin: Plugin, builtins: dict, key: str) -> Any:
        return schedules.resolve(plugin, builtins, f"algorithm.{key}")

    def traced(plugin: Plugin, builtins: dict, key: str) -> Callable:
        """A user's function becomes a new object, and so is compiled anew: what it reads may have changed."""
        key = f"algorithm.{key}"
        ramps = schedules.ramps(plugin, key)
        function = resolve(plugin.model_copy(update=ramps), builtins, key)
        if ramps and not isinstance(function, functools.partial):
            raise JaxrlError(f"{key}: only a function's options can follow a schedule, not a class's.")
        if isinstance(plugin.name, str) and plugin.name in builtins:
            return _shared(builtins[plugin.name], **getattr(function, "keywords", {}))
        return functools.partial(function)

    objective = Objective(
        traced(settings.loss, LOSSES | EPISODE_LOSSES, "loss"),
        coefficient(settings.kl, steps),
        coefficient(settings.entropy, steps),
        estimator=traced(settings.kl_estimator, ESTIMATORS, "kl_estimator"),
    )
    corrects_itself = "behaviour" in objective.reads
    if settings.correction:
        objective = replace(objective, correction=traced(settings.correction, CORRECTIONS, "correction"))
    elif rollout.staleness and not corrects_itself:
        objective = replace(objective, correction=truncated)
    method = Method(
        [on_host(transform, TRANSFORMS, "transforms") for transform in settings.transforms],
        on_host(settings.penalty, PENALTIES, "penalty") if settings.penalty else None,
        on_host(settings.advantage, ADVANTAGES, "advantage"),
        [on_host(part, FILTERS, "filters") for part in settings.filters],
        on_host(settings.aggregation, AGGREGATIONS, "aggregation"),
        objective,
        settings.updates,
        settings.epochs,
        schedules,
    )
    if settings.teacher and not method.needs_reference:
        raise JaxrlError(
            "Nothing learns from algorithm.teacher. Use `distill` or `kdrl`, or set algorithm.kl."
        )
    return method


@functools.cache
def _shared(function: Callable, **options: Any) -> Callable:
    """The same object for the same options, so that runs share their compiled step."""
    return functools.partial(function, **options) if options else function


def _check(settings: Algorithm, rollout: Rollout) -> None:
    """Refuse combinations that would run and learn nothing, or nonsense."""
    if settings.advantage.name in COMPARING and rollout.group_size < 2:
        raise JaxrlError("rollout.group_size must be at least 2: this advantage compares a group's answers.")
    if settings.updates > rollout.prompts:
        raise JaxrlError("algorithm.updates cannot exceed rollout.prompts: each update takes whole groups.")
    examples = settings.examples
    if settings.loss.name in _ON_PAIRS and (not examples or examples.name in ("demonstration", "rated")):
        raise JaxrlError(f"algorithm.loss: {settings.loss.name} needs `algorithm.examples: pairs`.")
    if settings.advantage.name in COMPARING and examples and examples.name in ("demonstration", "rated"):
        raise JaxrlError("algorithm.advantage compares a group's answers, and an example has only one.")
    if settings.scalar and (settings.kl or settings.entropy or settings.penalty):
        raise JaxrlError("A reward model has no probabilities, so it takes no KL or entropy term.")
    if examples and settings.sampling:
        raise JaxrlError("algorithm.sampling has no use with algorithm.examples, as nothing is sampled.")
    ignores_rewards = settings.advantage.name == "class-balanced" or settings.loss.name == "distill"
    if settings.penalty and (examples or ignores_rewards):
        raise JaxrlError(
            "algorithm.penalty changes sampled answers' rewards, which this method ignores. Use algorithm.kl."
        )
    parts = [*settings.sampling, *settings.transforms]
    if sum(part.name in ("greedy", "greedy-baseline") for part in parts) == 1:
        raise JaxrlError(
            "algorithm.transforms: greedy-baseline needs `greedy` in algorithm.sampling, and the reverse."
        )
