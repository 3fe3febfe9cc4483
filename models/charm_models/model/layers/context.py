"""The second argument of a layer: positions, segment ids, the layout and the cache."""

import dataclasses

import jax
from jax import Array

from charm_models.model.layers.cache import Cache
from charm_models.model.rotary import Rotary, Rotation
from charm_models.parallel.parallelism import Layout
from charm_models.parallel.remat import RECOMPUTE, RematPolicy


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """The second argument of a layer.

    Attributes:
        positions: ``[B, T]``, for rotary positions. By default, each token's place in its row.
        segment_ids: ``[B, T]``; tokens attend within their document.
        layout: The order of the tokens, and of the two arrays above.
        layer: The layer's number among those of its type, which picks its window and rotary
            settings. It may be traced.
        decoding: True in a decoding step of `generate`, where each row has one new token, which
            is replicated on every device.
    """

    positions: Array | None = None
    segment_ids: Array | None = None
    layout: Layout = dataclasses.field(default="contiguous", metadata={"static": True})
    layer: int | Array = 0
    decoding: bool = dataclasses.field(default=False, metadata={"static": True})
    cache: Cache | None = dataclasses.field(default=None, metadata={"static": True})
    # RoPE with its angles computed once, where all layers have the same settings.
    rotation: tuple[Rotary, Rotation] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )
    # Set by the GPT. It tells the layers whether to run in tiles.
    remat: RematPolicy = dataclasses.field(default=RECOMPUTE, metadata={"static": True})
