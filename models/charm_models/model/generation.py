"""Sampling: a prefill, then one decoding step a token, on a KV cache sharded over ``seq``.
Layers of linear attention keep a recurrent state in its place."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec as P

import charm_jax
from charm_jax._base.checks import whole_number
from charm_models.model.config import ModelConfig
from charm_models.model.gpt import GPT
from charm_models.model.inputs import check_tokens
from charm_models.model.layers.block import MIXERS
from charm_models.model.layers.cache import CACHE_LAYOUT, Cache, CacheArrays, CacheShape
from charm_models.model.layers.context import Context
from charm_models.model.layers.embedding import logits
from charm_models.parallel.fsdp import without_fsdp
from charm_models.parallel.parallelism import Parallelism

# Prompts and caches are padded to a multiple, so that similar lengths share a compiled program.
LENGTH_BUCKET = 64


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Picks a token from logits: greedily at temperature 0, or else by top-k and top-p sampling."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature is {self.temperature}; give 0 for greedy, or more")
        if self.top_k is not None:
            whole_number("top_k", self.top_k)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}; give a number above 0 and at most 1")
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            raise ValueError("top_k and top_p do nothing at temperature 0; give a higher one")

    def __call__(self, logits: Array, key: Array) -> Array:
        if self.temperature == 0:
            return jnp.argmax(logits)
        ranked, tokens = lax.top_k(
            logits / self.temperature, min(self.top_k or len(logits), len(logits))
        )
        if self.top_p < 1:
            probabilities = jax.nn.softmax(ranked)
            ranked = jnp.where(
                jnp.cumsum(probabilities) - probabilities < self.top_p, ranked, -jnp.inf
            )
        return tokens[jax.random.categorical(key, ranked)]


def generate(
    model: GPT,
    prompt: Sequence[int],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    stop_tokens: Collection[int] = (),
) -> Iterator[int]:
    """Yields the tokens that follow ``prompt``, up to but without the first of ``stop_tokens``.

    Greedy by default. The same seed gives the same tokens on every mesh, rounding aside.
    """
    sampling = Sampling(temperature, top_k, top_p)
    check_prompt(model.config, np.asarray(prompt), max_new_tokens)
    found = _generate(model, [prompt], max_new_tokens, sampling, seed, stop_tokens)
    return (token for _, token in found)


def generate_batch(
    model: GPT,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    stop_tokens: Collection[int] = (),
) -> list[list[int]]:
    """`generate` for prompts of any lengths, side by side. Prompt n has the seed ``seed + n``."""
    sampling = Sampling(temperature, top_k, top_p)
    for prompt in prompts:
        check_prompt(model.config, np.asarray(prompt), max_new_tokens)
    results: list[list[int]] = [[] for _ in prompts]
    if results:
        for row, token in _generate(model, prompts, max_new_tokens, sampling, seed, stop_tokens):
            results[row].append(token)
    return results


def check_prompt(config: ModelConfig, prompt: np.ndarray, max_new_tokens: int) -> None:
    if prompt.ndim != 1 or not len(prompt):
        raise ValueError(f"the prompt has shape {prompt.shape}; give one list of 1 or more tokens")
    whole_number("max_new_tokens", max_new_tokens)
    check_tokens(config, prompt)
    config.check_length(len(prompt) + max_new_tokens - 1)


def _generate(
    model: GPT,
    prompts: Sequence[Sequence[int]],
    count: int,
    sampling: Sampling,
    seed: int,
    stop: Collection[int],
) -> Iterator[tuple[int, int]]:
    """Yields ``(prompt index, token)`` for each new token."""
    lengths = np.array([len(prompt) for prompt in prompts])
    padded, capacity = (
        model.parallel.padded_length(-(-int(length) // LENGTH_BUCKET) * LENGTH_BUCKET)
        for length in (lengths.max(), lengths.max() + count)
    )
    rows = np.stack([np.pad(np.asarray(p, np.int32), (0, padded - len(p))) for p in prompts])
    model = _without_fsdp(model)
    # Decoding starts with a prompt's last token, and overwrites the padding's keys as it goes.
    cache = prefill(model, rows, (lengths - 1).astype(np.int32), capacity)
    every = np.arange(len(rows))
    tokens, active = rows[every, lengths - 1], every.tolist()
    for step in range(count):
        numbers = np.array([tokens, lengths - 1 + step, seed + every]).astype(np.uint32)
        chosen, cache = _decode(model, cache, numbers, sampling)
        tokens = np.asarray(chosen)
        if not (active := [row for row in active if int(tokens[row]) not in stop]):
            return
        yield from ((row, int(tokens[row])) for row in active)


@jax.jit
def _without_fsdp(model: GPT) -> GPT:
    """Gathers the weights once, so that the decoding steps need not."""
    return without_fsdp(model, model.parallel)


@functools.partial(jax.jit, static_argnums=3)
def prefill(model: GPT, prompts: Array, lengths: Array, capacity: int) -> CacheArrays:
    """Runs the padded prompts through the model. Returns a cache with room for ``capacity`` tokens,
    from which each row can go on after its first ``lengths``."""
    config, parallel = model.config, model.parallel
    shards = parallel.size("seq")
    order = np.asarray(charm_jax.positions(prompts.shape[1], CACHE_LAYOUT, shards))
    shapes = cache_shapes(config, parallel, len(prompts), capacity)

    def local(model: GPT, tokens: Array, positions: Array, lengths: Array) -> CacheArrays:
        cache = Cache({name: jnp.zeros(x.shape, x.dtype) for name, x in shapes.items()}, lengths)
        model.on_shards(tokens, Context(positions, layout=CACHE_LAYOUT, cache=cache))
        return cache.arrays

    specs = P(None, parallel.token_spec[1]), P(None, parallel.sequence_spec[1]), P()
    arrays = prompts[:, order], jnp.broadcast_to(order, prompts.shape), lengths
    return jax.shard_map(
        local,
        mesh=parallel.mesh,
        in_specs=(nnx.get_partition_spec(model), *specs),
        out_specs=_cache_specs(model),
        check_vma=False,
    )(model, *map(parallel.place, arrays, specs))


@functools.partial(jax.jit, static_argnums=3, donate_argnums=1)
def _decode(
    model: GPT, cache: CacheArrays, numbers: Array, sampling: Sampling
) -> tuple[Array, CacheArrays]:
    """One decoding step. ``numbers`` is ``[3, B]``: each row's last token, position and seed."""
    parallel = model.parallel

    def choose(scores: Array, position: Array, seed: Array) -> Array:
        return sampling(scores, jax.random.fold_in(jax.random.key(seed), position))

    def local(model: GPT, arrays: CacheArrays, numbers: Array) -> tuple[Array, CacheArrays]:
        (tokens, positions), cache = numbers[:2, :, None].astype(jnp.int32), Cache(arrays)
        context = Context(positions, layout=CACHE_LAYOUT, decoding=True, cache=cache)
        scores = logits(*model.on_shards(tokens, context))[:, 0]
        chosen = jax.vmap(choose)(scores, positions[:, 0], numbers[2])
        # Devices may round differently, and all must go on from the same token.
        return lax.pmax(chosen, parallel.mesh.axis_names), cache.arrays

    return jax.shard_map(
        local,
        mesh=parallel.mesh,
        in_specs=(nnx.get_partition_spec(model), _cache_specs(model), P()),
        out_specs=(P(), _cache_specs(model)),
        check_vma=False,
    )(model, cache, numbers)


def cache_shapes(
    config: ModelConfig, parallel: Parallelism, rows: int, capacity: int
) -> dict[str, CacheShape]:
    """The cache's arrays on one device, each for all the layers of a type."""
    return {
        name: CacheShape((layers, *one.shape), one.dtype, P(None, *one.spec))
        for layer_type, mixer in MIXERS.items()
        if (layers := len(config.layers_of(layer_type)))
        for name, one in mixer.cache_shapes(config, parallel, rows, capacity).items()
    }


def _cache_specs(model: GPT) -> dict[str, P]:
    return {name: x.spec for name, x in cache_shapes(model.config, model.parallel, 0, 0).items()}
