"""Forward and backward passes over packed tries: log-probs, and exactly accumulated gradients."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.algorithms.objective import Objective
from jaxrl.distributed import in_turn
from jaxrl.episodes import Ids
from jaxrl.mesh import Placement
from jaxrl.models.decoder import Params, trained
from jaxrl.models.families import Architecture
from jaxrl.training.columns import Columns, Table, episode_tables
from jaxrl.training.device import MicroBatch, Programs, Sums
from jaxrl.training.layerwise import Layerwise, Workspace
from jaxrl.trie import Packed, Row

# Does other work until the array is ready.
Wait = Callable[[jax.Array], None]
_QUEUED = 8  # micro-batches in flight: enough to keep the devices busy, and too few for a launch to block


class Passes:
    def __init__(self, arch: Architecture, on: Placement, remat: bool, scan: bool) -> None:
        self.arch, self.on, self.programs = arch, on, Programs(arch, on, remat, scan)
        self.layerwise = Layerwise(self.programs) if on.lone_cpu and not scan else None

    def logprobs(
        self, params: Params, packed: Packed, temperature: float, wait: Wait | None = None
    ) -> np.ndarray:
        """[targets], in the order of the calls that were packed. A scalar head gives its values."""
        return self.scores(params, packed, temperature, wait)[0]

    def scores(
        self, params: Params, packed: Packed, temperature: float, wait: Wait | None, flat: bool = False
    ) -> np.ndarray:
        """[1, targets] of log-probs, or with `flat` [2, targets]: those, and their mean over the vocabulary."""
        forward = (self.layerwise or self.programs).forward
        launches = (
            in_turn(forward(flat, params, self.on.put_rows(rows), np.float32(temperature)))
            for rows in packed.batches
        )
        results = _paced(launches, wait)
        out = np.zeros((1 + flat, packed.targets + 1), np.float32)  # padding lands in the last place
        for rows, values in zip(packed.batches, results, strict=True):
            out[:, np.stack([row.target_index for row in rows])] = jax.device_get(values)
        return out[:, :-1]

    def gradient(
        self,
        params: Params,
        packed: Packed,
        columns: Columns,
        objective: Objective,
        temperature: float,
        wait: Wait | None = None,
        done: int = 0,
        work: Workspace | None = None,
    ) -> tuple[Params, Sums]:
        """Of the trained weights. `done` counts the run's steps, for schedules.

        The next pass that is given the same `work` may consume this gradient.
        """
        tables: Iterable[Table | None] = [None] * len(packed.batches)
        if objective.per_episode:
            score = functools.partial(self.logprobs, params, temperature=temperature, wait=wait)
            tables = episode_tables(packed, columns, objective, score)
        padded = jax.tree.map(_with_padding, columns)
        own, work = trained(self.arch, params), work or Workspace()
        layerwise, programs = self.layerwise, self.programs
        grads = layerwise.zeros(work, own) if layerwise else programs.zeros(own)
        accumulate = functools.partial(layerwise.accumulate, work) if layerwise else programs.accumulate

        def launch(rows: list[Row], table: Table | None) -> Sums:
            nonlocal grads
            inputs = [(row, jax.tree.map(lambda x, row=row: x[row.target_index], padded)) for row in rows]
            batch = MicroBatch(*self.on.put_rows(inputs), table, np.float32(temperature), np.float32(done))
            grads, part = accumulate(objective, grads, params, batch)
            return part

        sums = _paced(map(launch, packed.batches, tables), wait)
        if layerwise:
            work.grads |= grads
        return grads, Sums(*np.sum(jax.device_get(sums), axis=0, dtype=float).tolist())


def _with_padding(column: np.ndarray) -> np.ndarray:
    """A padding target's index is -1, where it finds a zero."""
    return np.concatenate([column, np.zeros_like(column[:1])]).astype("i4" if column.ndim > 1 else "f4")


def _paced(launches: Iterable[Any], wait: Wait | None) -> list[Any]:
    results = []
    for result in launches:
        results.append(result)
        if wait and len(results) >= _QUEUED:
            wait(jax.tree.leaves(results[-_QUEUED])[0])
    if wait and results:
        wait(jax.tree.leaves(results[-1])[0])
    return results


def split_like(values: np.ndarray, pairs: Sequence[tuple[Ids, Ids]]) -> list[np.ndarray]:
    """[targets] to one array for each (context, tokens) pair."""
    return np.split(values, np.cumsum([len(tokens) for _, tokens in pairs]))[:-1]


# Shared, so that a second run or policy of the same model compiles nothing again.
passes = functools.lru_cache(maxsize=8)(Passes)
