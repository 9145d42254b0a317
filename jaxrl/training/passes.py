"""Forward and backward passes over packed tries: log-probs, and exactly accumulated gradients."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.algorithms.corrections import importance
from jaxrl.algorithms.kl import k3
from jaxrl.algorithms.objective import Objective
from jaxrl.distributed import in_turn
from jaxrl.episodes import Ids
from jaxrl.kernels.logprobs import token_logprobs
from jaxrl.kernels.trie_attention import trie_attention
from jaxrl.mesh import Placement
from jaxrl.models.decoder import Params, bind, shardings, trained
from jaxrl.models.families import Architecture
from jaxrl.training.columns import Columns, Table, episode_tables, group_losses
from jaxrl.trie import Packed, Row

# On rows this long Eigen keeps every core busy, where the default library runs attention and sums on one.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}
# The default schedule starts all that it can of unrolled layers, which takes two thirds more memory and no less time.
_UNROLLED_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class Sums(NamedTuple):
    """Scalars over a batch's targets. Only the loss is weighted."""

    loss: Any
    gap: Any
    entropy: Any
    kl: Any
    importance: Any
    importance_squared: Any


# Does other work until the array is ready.
Wait = Callable[[jax.Array], None]
_QUEUED = 8  # micro-batches in flight: enough to keep the devices busy, and too few for a launch to block


class Passes:
    def __init__(self, arch: Architecture, on: Placement, remat: bool, scan: bool) -> None:
        self.arch, self.on, self.remat, self.scan = arch, on, remat, scan
        like_grads, whole = trained(arch, shardings(arch, on)), on.sharding()
        options = _CPU_OPTIONS | ({} if scan else _UNROLLED_OPTIONS) if on.platform == "cpu" else None
        jit = functools.partial(jax.jit, compiler_options=options)
        self.forward = jit(
            lambda flat, params, row, temperature: self._forward(params, row, temperature, flat)[::2],
            static_argnums=0,
            out_shardings=whole,
        )
        self.zeros = jax.jit(functools.partial(jax.tree.map, jnp.zeros_like), out_shardings=like_grads)
        self.accumulate = jit(
            self._accumulate, static_argnums=0, donate_argnums=1, out_shardings=(like_grads, whole)
        )

    def logprobs(
        self, params: Params, packed: Packed, temperature: float, wait: Wait | None = None
    ) -> np.ndarray:
        """[targets], in the order of the calls that were packed. A scalar head gives its values."""
        return self.scores(params, packed, temperature, wait)[0]

    def scores(
        self, params: Params, packed: Packed, temperature: float, wait: Wait | None, flat: bool = False
    ) -> np.ndarray:
        """[1, targets] of log-probs, or with `flat` [2, targets]: those, and their mean over the vocabulary."""
        launches = (
            in_turn(self.forward(flat, params, self.on.put_rows(rows), np.float32(temperature)))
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
    ) -> tuple[Params, Sums]:
        """Of the trained weights. `done` counts the run's steps, for schedules."""
        tables: Iterable[Table | None] = [None] * len(packed.batches)
        if objective.per_episode:
            score = functools.partial(self.logprobs, params, temperature=temperature, wait=wait)
            tables = episode_tables(packed, columns, objective, score)
        padded = jax.tree.map(_with_padding, columns)
        grads = self.zeros(trained(self.arch, params))

        def launch(rows: list[Row], table: Table | None) -> Sums:
            nonlocal grads
            inputs = [(row, jax.tree.map(lambda x, row=row: x[row.target_index], padded)) for row in rows]
            scalars = np.float32(temperature), np.float32(done)
            grads, part = self.accumulate(
                objective, grads, params, *self.on.put_rows(inputs), table, *scalars
            )
            return part

        sums = _paced(map(launch, packed.batches, tables), wait)
        return grads, Sums(*np.sum(jax.device_get(sums), axis=0, dtype=float).tolist())

    def _forward(self, params: Params, row: Row, temperature: jax.Array, flat: bool) -> tuple[jax.Array, ...]:
        """The targets' log-probs, entropies and, if `flat`, mean log-probs over the vocabulary: all [B, T]."""
        arch, on, model = self.arch, self.on, bind(self.arch, params, self.on)

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, _: None, window: int | None) -> tuple:
            return trie_attention(q, k, v, row.positions, row.ends, window, on), None

        hidden, _ = model(row.tokens, row.positions, attend, on, remat=self.remat, scan=self.scan)
        parents = jnp.take_along_axis(hidden, row.parents[..., None], axis=1)

        def along(direction: jax.Array) -> jax.Array:
            """[E] to each target's parent's projection on it."""
            return jnp.take_along_axis((parents * direction).sum(-1), row.target_parents, axis=1)

        if arch.scalar:
            return along(model.score[...][0]), jnp.zeros(row.tokens.shape)
        head, targets = model.head(on), (row.parent_count, row.target_parents, row.target_tokens)
        logprob, entropy, normaliser = token_logprobs(
            parents, head, *targets, temperature, arch.known_ids, on
        )
        if not flat:
            return logprob, entropy
        known = jnp.arange(arch.vocab)[:, None] < arch.known_ids
        return logprob, entropy, along(head.mean(0, jnp.float32, where=known)) / temperature - normaliser

    def _accumulate(
        self,
        objective: Objective,
        grads: Params,
        params: Params,
        row: Row,
        columns: Columns,
        table: Table | None,
        temperature: jax.Array,
        done: jax.Array,
    ) -> tuple[Params, Sums]:
        real, objective = row.target_index >= 0, objective.at(done)

        def loss(own: Params) -> tuple[jax.Array, Sums]:
            outputs = self._forward(params | own, row, temperature, columns.next_flat is not None)
            t = columns.targets(real, *outputs)
            total = reported = jnp.where(real, columns.weight * objective(t), 0).sum()
            if table:
                by_group = group_losses(objective, t, columns.slot, real, table)
                total += jnp.where(table.share > 0, by_group, 0).sum()
                reported += jnp.where(table.share > 0, table.share * by_group, 0).sum()
            ratio = jnp.where(real, importance(t), 0)
            measures = jnp.abs(t.old - t.behaviour), t.entropy, k3(t), ratio, ratio**2
            return total, Sums(reported, *(measure.sum() for measure in measures))

        new, sums = jax.grad(loss, has_aux=True)(trained(self.arch, params))
        return jax.tree.map(jnp.add, grads, new), sums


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
