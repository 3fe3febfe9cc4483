"""The second argument of a layer: positions, segment ids, the layout and the KV cache."""

import dataclasses

import jax
from jax import Array

import charm_jax
from charm_models.model.rotary import Rotary, Rotation
from charm_models.parallel.parallelism import Layout
from charm_models.parallel.remat import RECOMPUTE, RematPolicy

CACHE_LAYOUT: Layout = "striped"


@dataclasses.dataclass(eq=False)
class KVCache:
    """Keys and values, ``[layers, B, S/s, K/t, H]`` each, while one layer runs.

    The cache is striped: position p is slot p // s of shard p % s. Every shard then holds an equal
    part of the keys at any length, and a prompt in striped order fills it without moving a key.
    """

    arrays: tuple[Array, Array]
    written: bool = False

    def write(self, key: Array, value: Array, context: "Context", axes: tuple[str, ...]) -> None:
        if self.written:
            raise ValueError("the KV cache holds one Attention a block; sample from model(tokens)")
        assert context.positions is not None
        keys, values = (
            charm_jax.write_cache(
                old,
                new,
                context.positions[:, 0] if context.decoding else 0,
                layer=context.layer,
                layout=CACHE_LAYOUT,
                axis_name=axes,
                replicated_update=context.decoding,
            )
            for old, new in zip(self.arrays, (key, value), strict=True)
        )
        self.arrays, self.written = (keys, values), True


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """The second argument of a layer.

    Attributes:
        positions: ``[B, T]``, for rotary positions. By default, each token's place in its row.
        segment_ids: ``[B, T]``; tokens attend within their document.
        layout: The order of the tokens, and of the two arrays above.
        layer: The layer's number, which picks its window and rotary settings. It may be traced.
        decoding: True in a decoding step of `generate`, where each row has one new token, which
            is replicated on every device.
    """

    positions: Array | None = None
    segment_ids: Array | None = None
    layout: Layout = dataclasses.field(default="contiguous", metadata={"static": True})
    layer: int | Array = 0
    decoding: bool = dataclasses.field(default=False, metadata={"static": True})
    cache: KVCache | None = dataclasses.field(default=None, metadata={"static": True})
    # Set by the GPT. It tells the layers whether to run in tiles.
    remat: RematPolicy = dataclasses.field(default=RECOMPUTE, metadata={"static": True})
    # RoPE with its angles computed once, where all layers have the same settings.
    rotation: tuple[Rotary, Rotation] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )
