"""One step of learning: scored groups in, updated weights and metrics out."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxrl import distributed
from jaxrl.algorithms.batch import Batch
from jaxrl.algorithms.losses import value_error
from jaxrl.algorithms.method import Method
from jaxrl.algorithms.objective import Objective
from jaxrl.cluster import watchdog
from jaxrl.config import schema
from jaxrl.episodes import Call, Group
from jaxrl.errors import JaxrlError
from jaxrl.models.decoder import Params, trained
from jaxrl.models.families import Architecture
from jaxrl.profile import phase
from jaxrl.training import updates
from jaxrl.training.actor import Actor
from jaxrl.training.device import Sums
from jaxrl.training.layerwise import Workspace
from jaxrl.training.optimizer import Optimizer, learning_rate
from jaxrl.training.passes import Passes, Wait
from jaxrl.training.updates import Update

_MAX_NONFINITE = 3
_CRITIC_LR = 10


@dataclass
class Weights:
    params: Params
    optimizer: Any
    reference: Params | None = None
    critic: "Weights | None" = None
    updates: int = 0  # begun in this process

    @property
    def version(self) -> int:
        return self.updates + (self.critic.updates if self.critic else 0)


class Prepared(NamedTuple):
    policy: list[Update]
    critic: list[Update]
    metrics: dict[str, float]


class Trainee:
    """A model that is trained: the policy, or its critic."""

    def __init__(
        self, passes: Passes, objective: Objective, settings: schema.Optimizer, work: Workspace
    ) -> None:
        self.passes, self.objective, self.work = passes, objective, work
        self.optimizer = Optimizer(settings, passes.arch, passes.on)
        self._nonfinite = 0

    def update(
        self, weights: Weights, update: Update, temperature: float, lr: float, done: int, wait: Wait | None
    ) -> dict[str, float]:
        watchdog.enter("training")
        packed, columns = update
        distributed.require_same("this step's batch", (packed.batches, columns))
        with phase("gradient"):
            grads, sums = self.passes.gradient(
                weights.params, *update, self.objective, temperature, wait, done, self.work
            )
        weights.updates += 1
        with phase("update"):
            own = trained(self.passes.arch, weights.params)
            own, weights.optimizer, norm = self.optimizer.update(own, weights.optimizer, grads, lr)
            weights.params = weights.params | own
        self._nonfinite = 0 if math.isfinite(norm) else self._nonfinite + 1
        if self._nonfinite == _MAX_NONFINITE:
            raise JaxrlError(
                f"{_MAX_NONFINITE} gradients in a row were not finite, and none was applied. "
                "Check the loss and the rewards' scale, or lower optimizer.lr."
            )
        sizes = {"nodes": packed.nodes, "targets": packed.targets, "unshared": packed.unshared}
        return dict(zip(Sums._fields, sums, strict=True)) | sizes | {"norm": norm, "updates": 1}


@functools.cache
def _value_objective(clip: float) -> Objective:
    return Objective(functools.partial(value_error, clip=clip))


class Learner:
    def __init__(
        self, actor: Actor, method: Method, recipe: schema.Recipe, teacher: Architecture | None = None
    ) -> None:
        self.actor, self.method, self.recipe, arch = actor, method, recipe, actor.model.arch
        self.temperature = 1.0 if recipe.algorithm.examples else recipe.rollout.temperature
        self.work = Workspace(actor.layout.row_tokens)
        self.policy = Trainee(actor.passes, method.objective, recipe.optimizer, self.work)
        self.reference = actor.passes_of(teacher or arch)
        self.critic: Trainee | None = None
        if not method.needs_critic and recipe.critic != schema.Critic():
            raise JaxrlError("The recipe sets `critic`, but this algorithm has none.")
        if method.needs_critic:
            lr = _CRITIC_LR * recipe.optimizer.lr if recipe.critic.lr is None else recipe.critic.lr
            self.critic = Trainee(
                actor.passes_of(replace(arch, scalar=True)),
                _value_objective(recipe.critic.clip),
                recipe.optimizer.model_copy(update={"lr": lr}),
                self.work,
            )

    def learn(self, weights: Weights, groups: list[Group], wait: Wait | None = None) -> dict[str, float]:
        """Update `weights` in place, once for each share of the groups in each epoch."""
        done = self.method.schedules.done
        with phase("prepare"):
            prepared = self.prepare(weights, groups, wait)

        def train(trainee: Trainee, own: Weights, rounds: list[Update]) -> tuple[Counter[str], float]:
            totals: Counter[str] = Counter()
            lr = learning_rate(trainee.optimizer.settings, done + 1, self.recipe.steps)
            for update in rounds:
                totals.update(trainee.update(own, update, self.temperature, lr, done, wait))
            return totals, lr

        metrics = prepared.metrics
        if self.critic and weights.critic:
            totals, _ = train(self.critic, weights.critic, prepared.critic)
            metrics["critic/loss"] = totals["loss"] / max(totals["updates"], 1)
        totals, lr = train(self.policy, weights, prepared.policy)
        count, targets = max(totals["updates"], 1), totals["targets"] or math.nan
        return metrics | {
            "loss": totals["loss"] / count,
            "lr": lr,
            "grad_norm": totals["norm"] / count,
            "entropy": totals["entropy"] / targets,
            "logprob_gap": totals["gap"] / targets,
            "staleness/ess": totals["importance"] ** 2 / (targets * totals["importance_squared"] or math.nan),
            **({"kl": totals["kl"] / targets} if weights.reference else {}),
            "tokens/computed": totals["nodes"],
            "tokens/unshared": totals["unshared"],
            "tokens/targets": totals["targets"],
        }

    def prepare(self, weights: Weights, groups: list[Group], wait: Wait | None = None) -> Prepared:
        method, actor = self.method, self.actor

        def score(name: str, calls: list[Call]) -> np.ndarray:
            passes, params = self.reference, weights.reference
            if name == "critic" and self.critic and weights.critic:
                passes, params = self.critic.passes, weights.critic.params
            elif name == "critic" or not params:
                need = {
                    "critic": "mark the advantage `with_critic`",
                    "reference": "set algorithm.penalty or kl",
                }
                raise JaxrlError(
                    f"A plug-in reads the {name}'s values, and the run has no {name}: {need[name]}."
                )
            packed = actor.pack([(call.context, call.tokens) for call in calls])
            return passes.logprobs(params, packed, self.temperature, wait)

        def score_old(packed: Any, flat: bool) -> np.ndarray:
            return actor.passes.scores(weights.params, packed, self.temperature, wait, flat)

        whole = Batch(groups, actor.layout.trainer, score)
        if not whole.episodes:
            return Prepared([], [], {})
        advantages, taught = updates.estimate(method, whole)
        shares, policy, critic = list(updates.shares(method, groups, whole)), [], []
        if taught is not None:
            critic = [updates.critic_update(actor, share, whole.values, taught) for share in shares]
            unexplained = np.var(taught - whole.values) / (np.var(taught) or np.nan)
            whole.metrics["critic/explained"] = float(1 - unexplained)
        if taught is None or method.schedules.done >= self.recipe.critic.warmup:
            reference = whole.reference if weights.reference else None
            for i, share in enumerate(shares):
                old = score_old if i or method.epochs > 1 else None
                policy.append(
                    updates.policy_update(actor, method.objective, share, advantages, reference, old)
                )
        return Prepared(policy * method.epochs, critic * method.epochs, whole.metrics)

    def stored(self, weights: Weights) -> dict[str, Any]:
        """What a checkpoint holds, by item."""
        items = {"params": trained(self.policy.passes.arch, weights.params), "optimizer": weights.optimizer}
        if self.critic and weights.critic:
            items["critic"] = trained(self.critic.passes.arch, weights.critic.params)
            items["critic_optimizer"] = weights.critic.optimizer
        return items
