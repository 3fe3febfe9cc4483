"""The private JAX APIs that the Pallas kernels use, and Mosaic GPU's differences by version."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax._src import config as private_config

from charm_jax.compat import JAX_VERSION


def gpu_kernel(
    body: Callable[..., None],
    mesh: Any,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
    **options: Any,
) -> Sequence[jax.Array]:
    """Runs ``body(*operand refs, *result refs)``, with some results in their operands' memory.

    The public ``plgpu.kernel`` updates in place only through ``jax.Ref``s, which it refuses
    under ``vmap`` and when they vary over a ``shard_map``'s axes.
    """
    from jax._src.pallas import mpmd

    with private_config._check_vma(False):
        call = mpmd._mpmd_map(
            [(mesh, body)], tuple(results), input_output_aliases=aliases, **options
        )
        return call(*operands)


def gpu_load(ref: Any, layout: Any) -> jax.Array:
    """Reads an untiled ref, in global or shared memory, into a register layout."""
    from jax.experimental.pallas import mosaic_gpu

    load: Any = mosaic_gpu.load
    index = ((),) if JAX_VERSION < (0, 11) else ()
    return load(ref, *index, layout=layout, optimized=False)


def gpu_store(ref: Any, value: jax.Array) -> None:
    """Writes registers to an untiled ref, however the warp's addresses fall."""
    from jax.experimental.pallas import mosaic_gpu

    store = getattr(mosaic_gpu, "store", None)
    if store is None:  # before jax 0.12.1, where assignment is as lenient
        ref[...] = value
    else:
        store(ref, value, optimized=False)


def gpu_transposed(ref: Any) -> Any:
    """A transposed view of a matrix in shared memory."""
    return ref.transpose((1, 0))


def gpu_accumulate(
    body: Callable[..., Any], start: jax.Array, *others: Any, interpret: bool
) -> tuple[jax.Array, Any]:
    """Runs ``body(accumulator holding start, *other accumulators)``, then waits for its wgmmas.
    Returns the first accumulator's value and the body's result.

    The interpreter can't store to an accumulator, so there ``start`` is added afterwards.
    """
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu

    def scoped(total: Any, *rest: Any) -> tuple[jax.Array, Any]:
        if not interpret:
            total[...] = start
        result = body(total, *rest)
        return (total[...] + start if interpret else total[...]), result

    return pallas.run_scoped(scoped, mosaic_gpu.ACC(start.shape, start.dtype), *others)
