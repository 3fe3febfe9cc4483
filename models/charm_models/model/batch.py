"""What the model is trained on, and how that lies on the mesh."""

from typing import Any, NamedTuple

import jax
import numpy as np

from charm_models.model.parallel import Parallelism

LAYOUT = "zigzag"


class Batch(NamedTuple):
    """``[B, T]`` each. ``segments`` is ``None`` when no sequence holds two documents."""

    tokens: Any
    targets: Any
    positions: Any
    segments: Any


def batch_specs(parallel: Parallelism, packed: bool) -> Batch:
    tokens, sequence = parallel.token_spec, parallel.sequence_spec
    return Batch(tokens, tokens, sequence, sequence if packed else None)


def abstract_batch(parallel: Parallelism, size: int, length: int, packed: bool = False) -> Batch:
    shape = size, parallel.padded_length(length)
    return Batch(
        *(
            None
            if spec is None
            else jax.ShapeDtypeStruct(shape, np.int32, sharding=parallel.sharding(spec))
            for spec in batch_specs(parallel, packed)
        )
    )
