"""Log-probs and entropies of chosen tokens, without ever holding more than a chunk of logits."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl.kernels.matmul import einsum
from jaxrl.kernels.softmax import MASKED
from jaxrl.mesh import Placement

CHUNK = {"cpu": 256, "gpu": 1024, "tpu": 1024}
_CPU_IDS = 1024  # in a block of the head, so that its logits stay in the cache


def block_ids(ids: int, on: Placement) -> int:
    """A head of `ids` rows is taken in blocks of this many. With no divisor near the wanted size, it is one."""
    least = -(-ids // _CPU_IDS) if on.platform == "cpu" else 1
    return next((ids // n for n in range(least, 8 * least) if ids % n == 0), ids)


@jax.named_call
def token_logprobs(
    hidden: jax.Array,
    head: jax.Array,
    count: jax.Array,
    parents: jax.Array,
    tokens: jax.Array,
    temperature: jax.Array,
    vocab: int,
    on: Placement,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's log-prob under its parent's logits, their entropy and their log-sum-exp: all [B, targets].

    hidden [B, T, E] holds the parents, of which the first count [B] are real; parents and tokens are
    [B, targets]. head is [V, E], and its ids from `vocab` on get no probability.
    """
    sliced = on.tensor > 1 and len(head) % on.tensor == 0
    head_axes = ("vocab" if sliced else None,)
    chunk = min(hidden.shape[1], CHUNK[on.platform])
    hidden = jnp.pad(hidden, ((0, 0), (0, -hidden.shape[1] % chunk), (0, 0)))

    def one_shard(hidden: jax.Array, head: jax.Array, count: jax.Array, *rest: jax.Array) -> tuple:
        parents, tokens, temperature = rest
        first = lax.axis_index("tensor") * len(head) if sliced else 0
        size = block_ids(len(head), on)
        blocks = head.reshape(-1, size, head.shape[1]), vocab - first - jnp.arange(0, len(head), size)
        normaliser, mean = lax.map(lambda b: _moments(chunk, hidden, b[0], count, b[1], temperature), blocks)
        local = tokens - first
        logit = einsum("te,te->t", hidden[parents], head[local.clip(0, len(head) - 1)]) / temperature
        logit = jnp.where((local >= 0) & (local < len(head)), logit, 0)
        return normaliser[:, parents], mean[:, parents], logit[None]

    rows, shards = ("batch",), ("batch", *head_axes)
    run = on.per_row(one_shard, [rows, head_axes, rows, rows, rows, ()], [shards] * 3)
    # Each is [B, blocks of all shards, targets], but the logits have one entry a shard.
    normalisers, means, logits = run(hidden, head, count, parents, tokens, temperature)
    normaliser = jax.nn.logsumexp(normalisers, axis=1)
    entropy = normaliser - (jax.nn.softmax(normalisers, axis=1) * means).sum(1)
    return logits.sum(1) - normaliser, entropy, normaliser


def _logits(hidden: jax.Array, head: jax.Array, vocab: jax.Array, temperature: jax.Array) -> jax.Array:
    """[V, chunk]. A CPU multiplies twice as fast with the long side first."""
    known = jnp.arange(len(head))[:, None] < vocab
    return jnp.where(known, einsum("ve,te->vt", head, hidden) / temperature, MASKED)


def _forward(
    chunk: int, hidden: jax.Array, head: jax.Array, count: jax.Array, vocab: jax.Array, temperature: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], tuple]:
    """The log-sum-exp [T] of each row's logits, and their mean [T] under the softmax."""
    chunks = hidden.reshape(-1, chunk, hidden.shape[-1])

    def one_chunk(i: jax.Array, out: jax.Array) -> jax.Array:
        logits = _logits(chunks[i], head, vocab, temperature)
        peak = logits.max(0)
        weights = jnp.exp(logits - peak)
        total = weights.sum(0)
        return out.at[:, i].set(jnp.stack([peak + jnp.log(total), (weights * logits).sum(0) / total]))

    out = lax.fori_loop(0, -(-count // chunk), one_chunk, jnp.zeros((2, len(chunks), chunk)))
    return (out[0].reshape(-1), out[1].reshape(-1)), (chunks, head, count, vocab, temperature, out)


def _backward(chunk: int, saved: tuple, cotangents: tuple[jax.Array, jax.Array]) -> tuple:
    chunks, head, count, vocab, temperature, (normaliser, mean) = saved
    d_normaliser, d_mean = (x.reshape(-1, chunk) / temperature for x in cotangents)

    def one_chunk(i: jax.Array, grads: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logits = _logits(chunks[i], head, vocab, temperature)
        spread = jnp.where(logits > MASKED, 1 + logits - mean[i], 0)
        d_logits = jnp.exp(logits - normaliser[i]) * (d_normaliser[i] + d_mean[i] * spread)
        d_logits = d_logits.astype(head.dtype)
        d_chunk = einsum("vt,ve->te", d_logits, head).astype(chunks.dtype)
        return grads[0].at[i].set(d_chunk), grads[1] + einsum("vt,te->ve", d_logits, chunks[i])

    zeros = jnp.zeros_like(chunks), jnp.zeros(head.shape)
    d_chunks, d_head = lax.fori_loop(0, -(-count // chunk), one_chunk, zeros)
    return d_chunks.reshape(-1, chunks.shape[-1]), d_head.astype(head.dtype), None, None, None


_moments = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_moments.defvjp(_forward, _backward)
