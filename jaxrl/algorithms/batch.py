"""The scored episodes of a step, as the arrays that advantages and aggregations work on."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxrl.episodes import Call, Group
from jaxrl.mesh import Placement
from jaxrl.plugins import Mark

# For an advantage that reads `batch.values`. It also returns the values [targets] that the critic is taught.
with_critic = Mark("with_critic")


class Batch:
    """N episodes. Their sampled tokens, call after call, are the targets.

    An episode that could not be scored, or drew nothing, is left out of every statistic and denominator.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        on: Placement,
        score: Callable[[str, list[Call]], np.ndarray] | None = None,
    ) -> None:
        """`score` runs the model of that name over calls."""
        self.on, self._score = on, score
        self.metrics: dict[str, float] = {}  # plug-ins may add to the step's
        kept = [
            (i, e)
            for i, group in enumerate(groups)
            for e in group.episodes
            if e.reward is not None and e.length
        ]
        self.episodes = [episode for _, episode in kept]
        self.groups = np.array([i for i, _ in kept], np.int32)  # [N], ascending
        self.outcomes = np.array([episode.reward for episode in self.episodes], np.float64)  # [N]
        self.rewards = self.outcomes  # [N], less the episode's penalties
        self.lengths = np.array([episode.length for episode in self.episodes], np.int64)  # [N]
        self.limits = np.array([groups[i].draw.max_tokens for i in self.groups], np.int64)  # [N]
        self.calls: list[Call] = [
            call for episode in self.episodes for call in episode.calls if len(call.tokens)
        ]
        self.ends = np.cumsum(self.lengths)  # [N], one past the episode's last target
        self.call_lengths = np.array([len(call.tokens) for call in self.calls], np.int64)  # [calls]
        self.call_ends = np.cumsum(self.call_lengths)  # [calls]
        self.call_episodes = np.searchsorted(self.ends, self.call_ends)  # [calls], into N
        self.penalties = np.zeros(self.lengths.sum())  # [targets]

    def penalise(self, costs: np.ndarray) -> None:
        """Take costs [targets] off the rewards."""
        self.penalties = costs
        self.rewards = self.outcomes - self.per_episode(costs)

    @property
    def early_rewards(self) -> np.ndarray:
        """[targets]: each turn's own reward on its last token, less the penalties."""
        rewards = -self.penalties.astype(np.float64)
        rewards[self.call_ends - 1] += [call.turn.reward or 0 for call in self.calls]
        return rewards

    @property
    def final_rewards(self) -> np.ndarray:
        """[N]: what is left of the reward for an episode's last token."""
        return self.outcomes - np.bincount(self.call_episodes, [call.turn.reward or 0 for call in self.calls])

    @property
    def token_rewards(self) -> np.ndarray:
        """[targets]: both."""
        rewards = self.early_rewards
        rewards[self.ends - 1] += self.final_rewards
        return rewards

    def per_call(self, values: np.ndarray) -> np.ndarray:
        """[targets] to each call's sum [calls]."""
        return np.add.reduceat(values, self.call_ends - self.call_lengths)

    def per_episode(self, values: np.ndarray) -> np.ndarray:
        """[targets] to each episode's sum [N]."""
        return np.add.reduceat(values, self.ends - self.lengths, dtype=np.float64)

    def per_target(self, values: np.ndarray) -> np.ndarray:
        """[N] to [targets]."""
        return np.repeat(values, self.lengths)

    @functools.cached_property
    def turns(self) -> np.ndarray:
        """[targets]: which of its episode's calls drew each."""
        return np.concatenate(
            [np.full(len(c.tokens), i) for e in self.episodes for i, c in enumerate(e.calls)]
        )

    @functools.cached_property
    def behaviour(self) -> np.ndarray:
        """[targets]: the sampler's log-probs, or NaN for tokens from the data."""
        return np.concatenate([call.logprobs for call in self.calls])

    @functools.cached_property
    def reference(self) -> np.ndarray:
        """[targets]: the reference's log-probs."""
        assert self._score
        return self._score("reference", self.calls)

    @functools.cached_property
    def values(self) -> np.ndarray:
        """[targets]: the critic's value of the state in which each was drawn."""
        assert self._score
        return self._score("critic", self.calls)


def less_mean(values: np.ndarray) -> np.ndarray:
    shifted = values.astype(np.float64) - values[0]  # equal ones give zeros, not a rounding residue
    return shifted - shifted.mean()


def variance(centred: np.ndarray) -> float:
    """With Bessel's correction. That of one value is 0."""
    return np.square(centred).sum() / max(len(centred) - 1, 1)
