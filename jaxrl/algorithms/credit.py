"""Credit by turn: advantages and filters that tell an episode's calls apart."""

from collections import defaultdict

import numpy as np

from jaxrl.algorithms.batch import Batch, less_mean, variance, with_critic


def turn_returns(batch: Batch, gamma: float = 1.0, eps: float = 1e-6) -> np.ndarray:
    """Each turn's discounted return, standardised over all the turns of its group: IterResearch and DART."""
    return _standardised_returns(batch, batch.per_call(batch.token_rewards), gamma, eps)


@with_critic
def progress(batch: Batch, gamma: float = 0.99, grounding: float = 0.5) -> tuple[np.ndarray, np.ndarray]:
    """SPA-RL: the critic splits R into each turn's contribution, and a turn that could be executed gains `grounding`.

    Teaching each contribution to move by the sum's error is the gradient of (their sum - R)^2.
    The last turn gets that error too, or the policy would learn to please a critic that knows nothing yet.
    """
    last, owner = batch.call_ends - 1, batch.call_episodes
    contributions, taught = batch.values[last], batch.values.copy()
    errors = batch.rewards - np.bincount(owner, contributions)
    taught[last] += (errors / np.bincount(owner))[owner]
    contributions[np.searchsorted(batch.call_ends, batch.ends)] += errors
    executed = np.array([call.turn.executed for call in batch.calls])
    return _standardised_returns(batch, contributions + grounding * executed, gamma, 1e-6), taught


def _standardised_returns(batch: Batch, rewards: np.ndarray, gamma: float, eps: float) -> np.ndarray:
    """rewards [calls] give [targets]."""
    returns, owner = rewards.astype(np.float64), batch.call_episodes
    for i in np.flatnonzero(owner[:-1] == owner[1:])[::-1]:
        returns[i] += gamma * returns[i + 1]
    for own in _by_group(batch):
        centred = less_mean(returns[own])
        returns[own] = centred / (np.sqrt(variance(centred)) + eps)
    return np.repeat(returns, batch.call_lengths)


def salt(batch: Batch, advantages: np.ndarray, history: int = 3) -> np.ndarray:
    """SALT: turns of a group with the same action, result and `history` turns before share their mean advantage."""
    means = batch.per_call(advantages) / batch.call_lengths
    steps = [(call.tokens.tobytes(), call.turn.observation) for call in batch.calls]
    firsts = np.searchsorted(batch.call_episodes, batch.call_episodes)
    alike = defaultdict(list)
    for i, episode in enumerate(batch.call_episodes):
        alike[batch.groups[episode], *steps[max(i - int(history), firsts[i]) : i + 1]].append(i)
    shifts = np.zeros(len(means))
    for own in alike.values():
        shifts[own] = means[own].mean() - means[own]
    return advantages + np.repeat(shifts, batch.call_lengths)


def duration(batch: Batch, advantages: np.ndarray) -> np.ndarray:
    """An episode weighs as much as its tools took, over the batch's mean: for runs that see few slow ones."""
    seconds = np.bincount(batch.call_episodes, [call.turn.seconds for call in batch.calls])
    return advantages * batch.per_target(seconds / seconds.mean()) if seconds.any() else advantages


def uncertain_turns(batch: Batch, advantages: np.ndarray, share: float = 0.8) -> np.ndarray:
    """DART: only the `share` of a group's turns with the most entropy, which the sampled log-probs estimate."""
    entropy = np.array([np.inf if call.given else -call.logprobs.mean() for call in batch.calls])
    kept = np.zeros(len(entropy), bool)
    for own in _by_group(batch):
        kept[own] = entropy[own] >= np.sort(entropy[own])[-max(round(share * len(own)), 1)]
    return advantages * np.repeat(kept, batch.call_lengths)


def _by_group(batch: Batch) -> list[np.ndarray]:
    """The numbers of each group's calls."""
    groups = batch.groups[batch.call_episodes]
    return np.split(np.arange(len(groups)), np.flatnonzero(np.diff(groups)) + 1)
