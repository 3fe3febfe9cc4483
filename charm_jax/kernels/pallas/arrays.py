"""The named arrays that a kernel reads and writes, and their buffers in shared memory.

A *matrix*, such as Q or dK, is ``[B, tokens, heads, size]``. A *vector* has one number for each
token, such as its log-sum-exp or its position, and is ``[B, heads, tokens]``. B and heads may be 1,
for an array that all examples or heads share. Inside a kernel the batch axis is gone.
"""

from collections.abc import Mapping
from typing import Any

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from charm_jax._base.compat.mosaic import Ref, gpu_swizzle
from charm_jax.kernels.pallas.tile_scheduler import Index, quotient_and_remainder

Arrays = Mapping[str, Any]  # Arrays outside a kernel, and refs to memory inside it.


def any_matrix(arrays: Arrays) -> Any:
    """One of the matrices, to read sizes from."""
    return max(arrays.values(), key=lambda x: len(x.shape))


def matrices_and_vectors(arrays: Arrays) -> tuple[dict[str, Ref], dict[str, Ref]]:
    rank = len(any_matrix(arrays).shape)
    matrices = {name: x for name, x in arrays.items() if len(x.shape) == rank}
    return matrices, {name: x for name, x in arrays.items() if name not in matrices}


def tokens_of_head(ref: Ref, tokens: slice | pl.Slice, head: Array, heads: int) -> Ref:
    """Some tokens of head ``head`` out of ``heads``. Where the array has fewer heads, as the keys
    do under grouped-query attention, neighbouring heads share one."""
    is_matrix = len(ref.shape) == 3
    own, _ = quotient_and_remainder(head, heads // ref.shape[1 if is_matrix else 0])
    return ref.at[tokens, own] if is_matrix else ref.at[own, tokens]


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> pl.MemoryRef:
    """Shared memory for matrices, laid out so that neither rows nor columns meet bank conflicts."""
    return plgpu.SMEM(shape, dtype, transforms=gpu_swizzle(dtype))


def smem_buffers(arrays: Arrays, slots: int, tokens: int) -> dict[str, pl.MemoryRef]:
    """Shared memory for each array: so many slots, each for ``tokens`` tokens of one head."""
    return {
        name: swizzled((slots, tokens, x.shape[-1]), x.dtype)
        if len(x.shape) == 4
        else plgpu.SMEM((slots, tokens), x.dtype)
        for name, x in arrays.items()
    }


def slot_of(buffers: Arrays, index: Index) -> dict[str, Ref]:
    """One slot of each of some `smem_buffers`."""
    return {name: buffer.at[index] for name, buffer in buffers.items()}
