"""Filters: pure functions from a `Batch` and its advantages [targets] to new advantages."""

import zlib

import numpy as np

from jaxrl.algorithms import credit
from jaxrl.algorithms.batch import Batch, less_mean, variance


def whiten(batch: Batch, advantages: np.ndarray) -> np.ndarray:
    """Mean 0 and deviation 1 over all targets."""
    centred = less_mean(advantages)
    return centred / np.sqrt(variance(centred) + 1e-8)


def drop_small(batch: Batch, advantages: np.ndarray, below: float = 0.01) -> np.ndarray:
    """LOOP: episodes with next to no advantage are not computed."""
    return advantages * batch.per_target(np.abs(batch.per_episode(advantages) / batch.lengths) >= below)


def clip_cov(
    batch: Batch, advantages: np.ndarray, share: float = 2e-4, low: float = 1.0, high: float = 5.0
) -> np.ndarray:
    """Clip-Cov: a random few of the likely, rewarded tokens that would collapse entropy get no advantage.

    The covariance takes the sampler's log-probs, so that the choice is made before any micro-batch.
    """
    sampled = ~np.isnan(batch.behaviour)
    if not sampled.any():
        return advantages
    logprobs = batch.behaviour - batch.behaviour[sampled].mean()
    covariance = (advantages - advantages[sampled].mean()) * logprobs
    candidates = np.flatnonzero((low < covariance) & (covariance < high))
    rng = np.random.default_rng(zlib.crc32(b"".join(call.tokens.tobytes() for call in batch.calls)))
    kept = advantages.copy()
    kept[rng.permutation(candidates)[: max(1, int(share * sampled.sum()))]] = 0
    return kept


FILTERS = {
    "whiten": whiten,
    "drop-small": drop_small,
    "clip-cov": clip_cov,
    "salt": credit.salt,
    "duration": credit.duration,
    "uncertain-turns": credit.uncertain_turns,
}
