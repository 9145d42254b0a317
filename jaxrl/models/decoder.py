"""The one decoder. It trains on tries and decodes on pages: only the `attend` that it is given differs.

Weights live outside it, in a flat dict under their Hugging Face names, and `bind` builds the modules
around them inside a compiled function.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxrl.kernels.matmul import project
from jaxrl.mesh import Axes, Placement
from jaxrl.models.families import Adapters, Architecture
from jaxrl.models.rope import rotate

T = TypeVar("T")
Params = dict[str, jax.Array]
# (q [B, T, H, D], k and v [B, T, K, D], the layer's cache, window) -> (output [B, T, H, D], new cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, int | None], tuple[jax.Array, Any]]

EMBEDDING, HEAD, SCORE = "model.embed_tokens.weight", "lm_head.weight", "score.weight"


@dataclass(frozen=True)
class Weight:
    """A weight's one declaration. Its sharding, its random start and the checks on loading follow from it."""

    name: str
    shape: tuple[int, ...]
    axes: Axes
    fill: float | None = None  # a constant start; None means normal
    std: float | None = None  # None means the architecture's


Source = Callable[[Weight], Any]


class Linear(nnx.Module):
    def __init__(
        self, source: Source, name: str, shape: tuple[int, int], axes: Axes, bias: bool, lora: Adapters | None
    ) -> None:
        self.weight = nnx.Param(source(Weight(f"{name}.weight", shape, axes)))  # [out, in]
        self.bias = nnx.Param(source(Weight(f"{name}.bias", shape[:1], (None,), 0.0))) if bias else None
        self.out_axis = None if axes[0] == "embed" else axes[0]
        self.scale = lora.alpha / lora.rank if lora and name.endswith(lora.targets) else None
        if lora and self.scale:  # PEFT's names, and the variance of its start
            rank, std = lora.rank, (3 * shape[1]) ** -0.5
            a = Weight(f"{name}.lora_A.weight", (rank, shape[1]), (None, axes[1]), None, std)
            b = Weight(f"{name}.lora_B.weight", (shape[0], rank), (axes[0], None), 0.0)
            self.a, self.b = nnx.Param(source(a)), nnx.Param(source(b))

    def __call__(self, x: jax.Array, on: Placement) -> jax.Array:
        """[B, T, in] to [B, T, out]."""
        y = project(x, self.weight[...], on)
        if self.scale:  # apart from W, in whose bfloat16 a small update would round away
            y += project((self.scale * project(x, self.a[...], on)).astype(x.dtype), self.b[...], on)
        y = y if self.bias is None else y + self.bias[...]
        # Pinning the rows makes FSDP gather the weights, not the activations.
        return checkpoint_name(on.constrain(y.astype(x.dtype), "batch", None, self.out_axis), "projection")


class Norm(nnx.Module):
    def __init__(self, source: Source, name: str, size: int, arch: Architecture) -> None:
        self.eps, self.offset = arch.norm_eps, float(arch.gemma)
        self.weight = nnx.Param(source(Weight(f"{name}.weight", (size,), (None,), 1 - self.offset)))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return (wide * (self.weight[...] + self.offset)).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, source: Source, name: str, arch: Architecture) -> None:
        self.arch = arch

        def into_heads(letter: str, heads: int) -> Linear:
            shape = (heads * arch.head_dim, arch.width)
            return Linear(
                source, f"{name}.{letter}_proj", shape, ("heads", "embed"), arch.qkv_bias, arch.lora
            )

        self.q, self.k, self.v = map(into_heads, "qkv", (arch.heads, arch.kv_heads, arch.kv_heads))
        shape = (arch.width, arch.heads * arch.head_dim)
        self.out = Linear(source, f"{name}.o_proj", shape, ("embed", "heads"), arch.out_bias, arch.lora)
        if arch.qk_norm:
            self.q_norm, self.k_norm = (Norm(source, f"{name}.{x}_norm", arch.head_dim, arch) for x in "qk")

    def __call__(self, x: jax.Array, angles: tuple, attend: Callable, on: Placement) -> tuple[jax.Array, Any]:
        arch = self.arch
        q, k, v = (
            layer(x, on).reshape(*x.shape[:2], -1, arch.head_dim) for layer in (self.q, self.k, self.v)
        )
        if arch.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (rotate(q, *angles) * arch.query_scale).astype(x.dtype), rotate(k, *angles).astype(x.dtype)
        if on.tensor > arch.kv_heads:  # every device needs a key-value head of its own
            k, v = (jnp.repeat(y, on.tensor // arch.kv_heads, axis=2) for y in (k, v))
        out, cache = attend(q, k, v)
        return self.out(out.reshape(*x.shape[:2], -1), on), cache


class Mlp(nnx.Module):
    def __init__(self, source: Source, name: str, arch: Architecture) -> None:
        shape, axes = (arch.mlp_width, arch.width), ("mlp", "embed")
        self.gate, self.up = (
            Linear(source, f"{name}.{x}_proj", shape, axes, arch.mlp_bias, arch.lora) for x in ("gate", "up")
        )
        self.down = Linear(source, f"{name}.down_proj", shape[::-1], axes[::-1], arch.mlp_bias, arch.lora)
        self.silu = arch.activation == "silu"

    def __call__(self, x: jax.Array, on: Placement) -> jax.Array:
        activate: Callable = jax.nn.silu if self.silu else jax.nn.gelu
        return self.down(activate(self.gate(x, on)) * self.up(x, on), on)


class Layer(nnx.Module):
    def __init__(self, source: Source, name: str, arch: Architecture) -> None:
        def norm(which: str) -> Norm:
            return Norm(source, f"{name}.{which}_layernorm", arch.width, arch)

        self.attention = Attention(source, f"{name}.self_attn", arch)
        self.mlp = Mlp(source, f"{name}.mlp", arch)
        self.before_attention = norm("input")
        self.before_mlp = norm("pre_feedforward" if arch.gemma else "post_attention")
        self.sandwich = arch.gemma
        if arch.gemma:
            self.after_attention, self.after_mlp = norm("post_attention"), norm("post_feedforward")

    def __call__(self, x: jax.Array, angles: tuple, attend: Callable, on: Placement) -> tuple[jax.Array, Any]:
        """x [B, T, E] to the same shape, and the layer's new cache."""
        with jax.named_scope("attention"):
            y, cache = self.attention(self.before_attention(x), angles, attend, on)
        x += self.after_attention(y) if self.sandwich else y
        with jax.named_scope("mlp"):
            y = self.mlp(self.before_mlp(x), on)
        return x + (self.after_mlp(y) if self.sandwich else y), cache


class Decoder(nnx.Module):
    def __init__(self, source: Source, arch: Architecture) -> None:
        self.arch = arch
        table = (arch.vocab, arch.width), ("vocab", "embed")
        self.embedding = nnx.Param(source(Weight(EMBEDDING, *table)))
        self.layers = nnx.List(Layer(source, f"model.layers.{i}", arch) for i in range(len(arch.layers)))
        self.norm = Norm(source, "model.norm", arch.width, arch)
        if arch.scalar:
            self.score = nnx.Param(source(Weight(SCORE, (1, arch.width), (None, None), 0.0)))
        elif not arch.tied:
            self.untied_head = nnx.Param(source(Weight(HEAD, *table)))

    def head(self, on: Placement) -> jax.Array:
        """[V, E]."""
        return (self.embedding if self.arch.tied else self.untied_head)[...].astype(on.head_dtype)

    def embed(self, tokens: jax.Array, on: Placement) -> jax.Array:
        """tokens [B, T] give the first layer's input [B, T, E]."""
        # Each FSDP shard looks up its columns for all its peers' rows. Left to itself, the compiler may
        # gather every row of the batch on every device.
        x = self.embedding[...][on.constrain(tokens, "replica")]
        x = on.constrain(x, "replica", None, "embed").astype(on.dtype)
        return on.constrain(x * jnp.array(self.arch.width**0.5, x.dtype) if self.arch.gemma else x, "batch")

    def finish(self, x: jax.Array, on: Placement) -> jax.Array:
        """The last layer's output [B, T, E] gives the states that the head reads."""
        return self.norm(x.astype(on.head_dtype))

    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array,
        attend: Attend,
        on: Placement,
        caches: Sequence[Any] | None = None,
        *,
        remat: bool = False,
        scan: bool = False,
    ) -> tuple[jax.Array, list[Any]]:
        """x [B, T, E] at positions [B, T] passes through the layers, each of which gives a new cache.

        The backward pass keeps only each layer's input with `remat`, and its matrix products without.
        `scan` compiles a run of like layers once, at the price of stacking their weights; it takes no caches.
        """
        arch = self.arch
        kept = jax.checkpoint_policies.save_only_these_names(*(() if remat else ("projection", "attention")))

        @functools.partial(jax.checkpoint, policy=kept, static_argnums=0, prevent_cse=not scan)
        def run(window: int | None, angles: tuple, x: jax.Array, layer: Layer, cache: Any = None) -> tuple:
            return layer(x, angles, lambda q, k, v: attend(q, k, v, cache, window), on)

        new_caches: list[Any] = []
        angles = {kind: kind.rope.angles(positions) for kind in dict.fromkeys(arch.layers)}
        for kind, indices in itertools.groupby(range(len(arch.layers)), arch.layers.__getitem__):
            step = functools.partial(run, kind.window, angles[kind])
            if scan:
                stacked = jax.tree.map(lambda *w: jnp.stack(w), *(self.layers[i] for i in indices))
                x, _ = jax.lax.scan(step, x, stacked)
                continue
            for i in indices:
                x, cache = step(x, self.layers[i], caches[i] if caches else None)
                new_caches.append(cache)
        return x, new_caches


@functools.cache
def weights(arch: Architecture) -> dict[str, Weight]:
    """Every weight of the model, by name."""
    found: dict[str, Weight] = {}
    Decoder(lambda weight: found.setdefault(weight.name, weight).fill, arch)
    return found


@functools.cache
def _trained_names(arch: Architecture) -> tuple[str, ...]:
    whole = (SCORE, EMBEDDING, HEAD) if arch.lora and arch.lora.tables else (SCORE,)
    return tuple(name for name in weights(arch) if not arch.lora or ".lora_" in name or name in whole)


def trained(arch: Architecture, params: dict[str, T]) -> dict[str, T]:
    """Those that get gradients."""
    return {name: params[name] for name in _trained_names(arch)}


def compute_dtype(arch: Architecture, name: str, on: Placement) -> str:
    """Norms, biases and a scalar head are small, and stay float32."""
    if len(weights(arch)[name].shape) == 1 or name == SCORE:
        return "float32"
    return on.head_dtype if name == (EMBEDDING if arch.tied else HEAD) else on.dtype


def to_compute_dtype(arch: Architecture, params: Params, on: Placement) -> Params:
    return {name: x.astype(compute_dtype(arch, name, on)) for name, x in params.items()}


def bind(arch: Architecture, params: Params, on: Placement) -> Decoder:
    # Rows are looked up before the cast, so that the gradients of a repeated token add up in float32.
    cast = to_compute_dtype(arch, params, on) | {EMBEDDING: params[EMBEDDING]}
    return Decoder(lambda weight: cast[weight.name], arch)


def shardings(arch: Architecture, on: Placement) -> dict[str, jax.sharding.NamedSharding]:
    return {name: on.sharding(weight.axes, weight.shape) for name, weight in weights(arch).items()}


def abstract_params(arch: Architecture, on: Placement) -> dict[str, Any]:
    """Shapes, dtypes and shardings in training. Only weights that are trained need a float32 master."""
    placed, masters = shardings(arch, on), trained(arch, weights(arch))
    return {
        name: jax.ShapeDtypeStruct(
            w.shape, "float32" if name in masters else compute_dtype(arch, name, on), sharding=placed[name]
        )
        for name, w in weights(arch).items()
    }


def abstract_compute_params(arch: Architecture, on: Placement) -> dict[str, Any]:
    return {
        name: x.update(dtype=compute_dtype(arch, name, on)) for name, x in abstract_params(arch, on).items()
    }


def in_compute_dtype(arch: Architecture, params: Params, on: Placement) -> Params:
    """One cast and gather on the devices. Arrays that need neither stay the same buffers."""
    placed = shardings(arch, on)
    odd = {
        name: x
        for name, x in params.items()
        if x.dtype != compute_dtype(arch, name, on) or not x.sharding.is_equivalent_to(placed[name], x.ndim)
    }
    return params | converter(arch, on, tuple(odd))(odd) if odd else params


@functools.lru_cache(maxsize=16)
def converter(arch: Architecture, on: Placement, names: tuple[str, ...]) -> Callable[[Params], Params]:
    placed = shardings(arch, on)
    cast = functools.partial(to_compute_dtype, arch, on=on)
    return jax.jit(cast, out_shardings={name: placed[name] for name in names})
