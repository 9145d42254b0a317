"""Measuring a model on a recipe's problems, during a run or by itself."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from jaxrl.algorithms.batch import Batch
from jaxrl.config.schema import Recipe
from jaxrl.data.rows import Split
from jaxrl.episodes import Draw
from jaxrl.layout import choose_layout
from jaxrl.models.decoder import Params
from jaxrl.reporting.clock import Clock
from jaxrl.reporting.statistics import evaluation_metrics, preference_metrics
from jaxrl.storage.origin import open_model
from jaxrl.training.actor import Actor
from jaxrl.training.model_rewards import open_scorer
from jaxrl.training.task import Task


def evaluate(
    task: Task, actor: Actor, params: Params, step: int = 0, should_stop: Callable[[], bool] = lambda: False
) -> dict[str, float]:
    """Accuracy if the answers are sampled, and otherwise the loss or the margin on the data's."""
    samples, limit = task.recipe.eval.samples, task.max_tokens["eval"]
    draws = [Draw(problem.index, problem, samples, limit) for problem in task.problems["eval"]]
    with Clock() as clock:
        groups, _ = task.collect(actor, params, step, draws, "eval", should_stop)
    if "eval" not in task.taught:
        return evaluation_metrics(groups, samples) | {"time/eval": clock.seconds}
    batch = Batch(groups, actor.layout.trainer)
    logprobs = np.concatenate(actor.logprobs(params, [(c.context, c.tokens) for c in batch.calls], 1))
    if task.paired:
        sums = batch.per_episode(logprobs)
        return preference_metrics((sums[::2] - sums[1::2]).tolist())
    return {"eval/loss": -float(logprobs.mean()), "eval/count": len(groups)}


@contextlib.contextmanager
def open_task(recipe: Recipe, split: Split, samples: int) -> Iterator[tuple[Task, Actor, Params]]:
    """The recipe's model, ready to answer each problem of one split `samples` times."""
    with open_scorer(recipe) as scorer:
        task = Task(recipe, open_model(recipe), scorer, [split])
        actor = Actor(task.model, choose_layout(task.model.arch, recipe, task.workload(samples)))
        scorer.load()
        yield task, actor, task.origin.load(actor.layout.trainer)
