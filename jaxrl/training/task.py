"""A recipe's problems and rewards: what is asked of a model, and how its answers are judged."""

import contextlib
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from jaxrl import distributed
from jaxrl.agents.programs import agent_program
from jaxrl.algorithms.batch import Batch
from jaxrl.cluster import watchdog
from jaxrl.config.schema import Recipe
from jaxrl.data.examples import EXAMPLES, Teacher
from jaxrl.data.problems import Lessons, Problems, load_problems, overlap
from jaxrl.data.prompts import Encoder
from jaxrl.data.rows import Split
from jaxrl.data.selectors import SELECTORS
from jaxrl.episodes import Draw, Group
from jaxrl.errors import JaxrlError
from jaxrl.layout import Workload, choose_layout
from jaxrl.models.decoder import Params
from jaxrl.profile import phase
from jaxrl.reporting.clock import Clock
from jaxrl.reporting.statistics import evaluation_metrics, preference_metrics
from jaxrl.rewards.scorer import Scorer
from jaxrl.rollouts.driver import Interrupted
from jaxrl.rollouts.hints import HINT_MARGIN
from jaxrl.rollouts.programs import PROGRAMS, STEERING
from jaxrl.rollouts.steering import refuse_clashes
from jaxrl.rollouts.threads import refuse_threads
from jaxrl.sampler.request import Sampling
from jaxrl.schedules import Schedules
from jaxrl.storage.origin import Origin, open_model
from jaxrl.training.actor import Actor
from jaxrl.training.cast import fitted
from jaxrl.training.model_rewards import open_scorer
from jaxrl.training.optimizer import moments

log = logging.getLogger("jaxrl")


class Task:
    """Making one reads and checks all the data, so that bad input is refused before anything compiles."""

    def __init__(
        self, recipe: Recipe, origin: Origin, scorer: Scorer, splits: Sequence[Split], training: bool = False
    ) -> None:
        self.recipe, self.scorer, self.schedules = recipe, scorer, Schedules(recipe.steps)
        resolve, algorithm = self.schedules.resolve, recipe.algorithm
        self.program = resolve(recipe.rollout.program, PROGRAMS, "rollout.program")
        self.selector: Any = resolve(recipe.data.selector, SELECTORS, "data.selector") if training else None
        self.steering = [
            resolve(part, STEERING, "algorithm.sampling") for part in algorithm.sampling if training
        ]
        self._make = (
            resolve(algorithm.examples, EXAMPLES, "algorithm.examples") if algorithm.examples else None
        )
        tokens, scalar = getattr(self.program, "tokens", ()), getattr(self._make, "scalar", False)
        if scalar and recipe.reward:
            raise JaxrlError("A reward model writes no answers for `reward` to score. Remove `reward`.")
        refuse_clashes(self.steering, bool(tokens) or recipe.agent.active, recipe.agent.rewards)
        self.origin = fitted(origin, recipe, tokens, scalar, training)
        self.model = self.origin.description
        self.data = recipe.data
        if recipe.agent.active:
            self.program = agent_program(recipe.agent, self.model, recipe.data)
            self.data = self.program.data
        self.encoder = Encoder(self.model.tokenizer, self.data, self.model.arch.vocab)
        self.examples, self._taught = None, set()  # the splits whose episodes come from the data
        if self._make:
            self.examples = functools.partial(self._make, teach=Teacher(self.model, self.data, self.program))
            self._taught = {"train"} if recipe.reward or recipe.agent.rewards else {"train", "eval"}
        limits = {
            "train": recipe.rollout.max_tokens,
            "eval": recipe.eval.max_tokens or recipe.rollout.max_tokens,
        }
        self.max_tokens = limits | dict.fromkeys(self._taught, 0)
        self.problems = {split: self._load(split) for split in splits}
        if len(splits) == 2 and (shared := overlap(self.problems["train"], self.problems["eval"])):
            log.warning(
                f"{shared} of the {len(self.problems['eval'])} evaluation prompts are also in data.train."
            )

    def workload(self, samples: int | None = None) -> Workload:
        """Of training, or given `samples` of answering every problem that often.

        Where training samples, it alone sizes the sampler, so that turning evaluation on cannot change a run.
        """
        longest = max(problems.longest + self.max_tokens[split] for split, problems in self.problems.items())
        split = next((split for split in self.problems if split not in self._taught), None)
        training: dict = {}
        if not samples:
            training = {
                "training": True,
                "moments": moments(self.recipe.optimizer),
                "staleness": self.recipe.staleness,
            }
        if split is None:
            return Workload(1, 1, longest, 1, longest, **training)
        problems, rollout = self.problems[split], self.recipe.rollout
        counts = len(problems), samples or self.recipe.eval.samples
        counts = (rollout.prompts, rollout.group_size) if split == "train" and not samples else counts
        width = getattr(self.program, "width", 1)
        prompt = longest - self.max_tokens[split] if self._taught else problems.longest
        hints = any(getattr(part, "hints", False) for part in self.steering) * (
            rollout.max_tokens + HINT_MARGIN
        )
        extra = min(getattr(self.program, "extra_tokens", 0) + hints, self.model.arch.context - longest)
        return Workload(
            *counts, prompt + extra, self.max_tokens[split], longest + extra, width=width, **training
        )

    def collect(
        self,
        actor: Actor,
        params: Params,
        step: int,
        draws: list[Draw],
        split: Split,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> tuple[list[Group], dict[str, float]]:
        """Play and score `draws` with the weights that `step` steps made. Every process gets all the groups."""
        if self.examples and split in self._taught:
            if distributed.agree([should_stop()])[0]:
                raise Interrupted
            return [Group(draw, self.examples(draw.problem)) for draw in draws], {}
        stream = (self.recipe.seed, split)
        groups = actor.play(params, step, draws, self.program, self.sampling(split), stream, should_stop)
        return self.judge(groups, step)

    def judge(self, groups: list[Group], step: int) -> tuple[list[Group], dict[str, float]]:
        """Score this process's groups. Every process gets all of them, in the order drawn."""
        watchdog.enter("scoring, or waiting for another host's rewards")
        with phase("rewards"):
            own = self.scorer.score(groups, step, self.recipe.steps, distributed.gather)
        shares = distributed.gather((groups, own))
        reported = defaultdict(list)
        for share, metrics in shares:
            for key, value in metrics.items():
                reported[key].append((value, sum(len(group.episodes) for group in share)))
        metrics = {key: fmean(*zip(*pairs, strict=True)) for key, pairs in reported.items()}
        metrics["reward/failures"] = math.fsum(value for value, _ in reported["reward/failures"])
        return sorted((group for share, _ in shares for group in share), key=lambda g: g.draw.number), metrics

    def evaluate(
        self, actor: Actor, params: Params, step: int = 0, should_stop: Callable[[], bool] = lambda: False
    ) -> dict[str, float]:
        samples = self.recipe.eval.samples
        draws = [
            Draw(problem.index, problem, samples, self.max_tokens["eval"])
            for problem in self.problems["eval"]
        ]
        with Clock() as clock:
            groups, _ = self.collect(actor, params, step, draws, "eval", should_stop)
        if "eval" not in self._taught:
            return evaluation_metrics(groups, samples) | {"time/eval": clock.seconds}
        batch = Batch(groups, actor.layout.trainer)
        logprobs = np.concatenate(actor.logprobs(params, [(c.context, c.tokens) for c in batch.calls], 1))
        if getattr(self._make, "paired", False):
            sums = batch.per_episode(logprobs)
            return preference_metrics((sums[::2] - sums[1::2]).tolist())
        return {"eval/loss": -float(logprobs.mean()), "eval/count": len(groups)}

    def sampling(self, split: Split) -> Sampling:
        rollout, settings = self.recipe.rollout, self.recipe.eval
        temperature = rollout.temperature
        if split == "eval" and (settings.temperature is not None or settings.samples == 1):
            temperature = settings.temperature or 0
        return Sampling(
            temperature, rollout.top_k, rollout.top_p, tuple(rollout.stop_ids), tuple(rollout.stop)
        )

    def _load(self, split: Split) -> Problems:
        model, taught = self.model, split in self._taught
        data, source = self.data, getattr(self.recipe.data, split)
        if not source:
            raise JaxrlError(f"The recipe needs `data.{split}`.")
        room = model.arch.context - self.max_tokens[split]
        if room < 1:
            key = "eval" if split == "eval" and self.recipe.eval.max_tokens else "rollout"
            raise JaxrlError(
                f"{key}.max_tokens={self.max_tokens[split]} leaves no room for a prompt "
                f"in the model's context of {model.arch.context} tokens."
            )
        readers: list[Any] = [self._make] if taught else self.steering if split == "train" else []
        problems = load_problems(
            source,
            data,
            model.tokenizer,
            split=split,
            max_prompt_tokens=min(data.max_prompt_tokens or room, room),
            vocab_size=model.arch.vocab,
            limit=self.recipe.eval.limit if split == "eval" else None,
            supervised=self.examples is not None,
            paired=getattr(self._make, "paired", False),
            required={name: kind for part in readers for name, kind in getattr(part, "columns", {}).items()},
            lessons=Lessons(model.arch.context, getattr(self.program, "check", refuse_threads))
            if taught
            else None,
        )
        if not taught:
            self.scorer.check(problems.columns, problems.column, source)
            getattr(self.program, "check_columns", list)(problems.columns)
        for part in filter(lambda part: hasattr(part, "check"), readers):
            part.check(problems, self.scorer)
        if problems.dropped:
            log.warning(
                f"data.{split}: dropped {problems.dropped} over-long prompts, and kept {len(problems)}."
            )
        return problems


@contextlib.contextmanager
def open_task(recipe: Recipe, split: Split, samples: int) -> Iterator[tuple[Task, Actor, Params]]:
    """The recipe's model, ready to answer each problem of one split `samples` times."""
    with open_scorer(recipe) as scorer:
        task = Task(recipe, open_model(recipe), scorer, [split])
        actor = Actor(task.model, choose_layout(task.model.arch, recipe, task.workload(samples)))
        scorer.load()
        yield task, actor, task.origin.load(actor.layout.trainer)
