"""What an update minimises: a loss, its correction, and the KL and entropy terms."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.algorithms import episode_losses, losses
from jaxrl.algorithms.episode_losses import Episodes
from jaxrl.algorithms.kl import k3
from jaxrl.algorithms.losses import Targets
from jaxrl.errors import JaxrlError
from jaxrl.schedules import Ramp, value_at

# With no advantage, these have no gradient.
_FOLLOW_ADVANTAGE = (
    *(losses.clipped, losses.cispo, losses.importance, losses.likelihood, losses.rl_plus),
    *(episode_losses.gspo, episode_losses.episode_clipped, episode_losses.p3o, episode_losses.a_lol),
)


@dataclass(frozen=True)
class Objective:
    """A coefficient, or a keyword of a part, may be a `Ramp` until `at` fixes it."""

    loss: Callable[[Any], jax.Array]
    kl: Any = 0.0
    entropy: Any = 0.0
    correction: Callable[[Targets], jax.Array] | None = None
    estimator: Callable[[Targets], jax.Array] = k3

    def at(self, done: Any) -> "Objective":
        def fixed(part: Any) -> Any:
            options = getattr(part, "keywords", {})
            ramps = {name: option(done) for name, option in options.items() if isinstance(option, Ramp)}
            return functools.partial(part, **ramps) if ramps else value_at(part, done)

        return Objective(*map(fixed, (self.loss, self.kl, self.entropy, self.correction, self.estimator)))

    def __call__(self, t: Targets) -> jax.Array:
        """[B, T]: all but a loss on whole episodes."""
        terms = self.kl * self.estimator(t) - self.entropy * t.entropy
        return terms if self.per_episode else self.factor(t) * self.loss(t) + terms

    def factor(self, t: Targets) -> Any:
        return jax.lax.stop_gradient(self.correction(t)) if self.correction else 1

    @property
    def per_episode(self) -> bool:
        return episode_losses.per_episode.is_on(self.loss)

    @property
    def needs_advantage(self) -> bool:
        """Whether a target with zero advantage is known to add nothing, and may be skipped."""
        return getattr(self.loss, "func", self.loss) in _FOLLOW_ADVANTAGE and not (self.kl or self.entropy)

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl) or "reference" in self.reads

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        """The fields that the loss looks at, found by tracing it on shapes."""
        seen: set[str] = set()
        record: Any = Episodes if self.per_episode else Targets

        class Watched(record):
            def __getattribute__(self, name: str) -> Any:
                seen.add(name)
                return super().__getattribute__(name)

        field = jax.ShapeDtypeStruct((4,) if self.per_episode else (2, 4), jnp.float32)
        result = jax.eval_shape(lambda x: self.at(0).loss(Watched(*[x] * len(record._fields))), field)
        shapes = [field.shape, ()] if self.per_episode else [field.shape]
        if getattr(result, "shape", None) not in shapes:
            unit = "episode" if self.per_episode else "target"
            raise JaxrlError(f"algorithm.loss must give an array with one value per {unit}, unweighted.")
        return frozenset(seen) & frozenset(record._fields)
