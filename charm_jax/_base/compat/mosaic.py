"""What Mosaic GPU keeps private, lacks in its interpreter, or spells differently by version."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax._src import config as private_config
from jax.typing import DTypeLike

from charm_jax._base.compat import JAX_VERSION

# A view of memory, a barrier or an accumulator, as a kernel's body holds it. Pallas has no type
# for these: its own annotations name abstract values, which no caller has.
Ref: TypeAlias = Any
Result = TypeVar("Result")


def _mosaic_gpu() -> Any:
    """Imported on first use: it is slow to import, and some platforms' jaxlib lacks it."""
    from jax.experimental.pallas import mosaic_gpu

    return mosaic_gpu


def gpu_kernel(
    body: Callable[..., None],
    mesh: Any,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
    interpret: bool,
    **options: Any,
) -> Sequence[jax.Array]:
    """Runs ``body(*operand refs, *result refs)``, with some results in their operands' memory.

    The public ``plgpu.kernel`` updates in place only through ``jax.Ref``s, which it refuses
    under ``vmap`` and when they vary over a ``shard_map``'s axes. In the interpreter a race
    is an error.
    """
    from jax._src.pallas import mpmd

    if interpret:
        options["interpret"] = _mosaic_gpu().InterpretGPUParams(detect_races=True)
    with private_config._check_vma(False):
        if JAX_VERSION < (0, 12):
            # There `warp_map` refuses operands typed as varying. A reshape in here drops the type.
            operands = [x[None].squeeze(0) for x in operands]
        call = mpmd._mpmd_map(
            [(mesh, body)], tuple(results), input_output_aliases=aliases, **options
        )
        return call(*operands)


def gpu_load(ref: Ref, layout: Any) -> jax.Array:
    """Reads an untiled ref, in global or shared memory, into a register layout."""
    index = ((),) if JAX_VERSION < (0, 11) else ()
    return _mosaic_gpu().load(ref, *index, layout=layout, optimized=False)


def gpu_store(ref: Ref, value: jax.Array) -> None:
    """Writes registers to an untiled ref, however the warp's addresses fall."""
    store = getattr(_mosaic_gpu(), "store", None)
    if store is None:  # before jax 0.12.1, where assignment is as lenient
        ref[...] = value
    else:
        store(ref, value, optimized=False)


def gpu_swizzle(dtype: DTypeLike) -> tuple[Any, Any]:
    """The transforms of a matrix in shared memory, in tiles of 8 rows of 128 bytes."""
    gpu = _mosaic_gpu()
    return gpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), gpu.SwizzleTransform(128)


def gpu_store_swizzled(ref: Ref, matrix: jax.Array, layout: Any = None) -> None:
    """Writes a matrix to shared memory and does nothing else: assignment would also load the old
    value, and wait for the whole warpgroup before and after. The layout is wgmma's by default."""
    gpu = _mosaic_gpu()

    @gpu.inline_mgpu(arg_types=(gpu.RefType(gpu_swizzle(matrix.dtype)), layout or gpu.Layout.WGMMA))
    def store(_: Any, tiles: Any, array: Any) -> None:
        array.store_tiled(tiles, swizzle=128)

    store(ref, matrix)


def gpu_store_transposed(ref: Ref, matrix: jax.Array, layout: Any) -> None:
    """As `gpu_store_swizzled`, but writes the matrix's transpose, to untiled shared memory."""
    from jax.experimental.mosaic.gpu import memref_transpose

    gpu = _mosaic_gpu()

    @gpu.inline_mgpu(arg_types=(gpu.RefType(), layout))
    def store(_: Any, rows: Any, array: Any) -> None:
        array.store_untiled(memref_transpose(rows, (1, 0)), optimized=False)

    store(ref, matrix)


def gpu_accumulate(
    body: Callable[[Ref], Result], start: jax.Array, interpret: bool
) -> tuple[jax.Array, Result]:
    """Runs ``body(accumulator holding start)``, then waits for its wgmmas. Returns the
    accumulator's value and the body's result.

    The interpreter can't store to an accumulator, so there ``start`` is added afterwards.
    """
    from jax.experimental import pallas

    def scoped(total: Ref) -> tuple[jax.Array, Result]:
        if not interpret:
            total[...] = start
        result = body(total)
        return (total[...] + start if interpret else total[...]), result

    return pallas.run_scoped(scoped, _mosaic_gpu().ACC(start.shape, start.dtype))


# The interpreter has neither `mma` nor `cp.async`; there they are a plain product and a plain copy.


def gpu_mma(total: jax.Array, left: jax.Array | Ref, right: Ref, interpret: bool) -> jax.Array:
    """``total + left @ right``. ``right`` is in shared memory, and ``left`` may be."""
    gpu = _mosaic_gpu()
    left_layout, right_layout = gpu.Layout.MMA_LHS(left.dtype), gpu.Layout.MMA_RHS(right.dtype)
    if isinstance(left, jax.Array) and not isinstance(left, jax.Ref):
        left = left if interpret else _as_left_operand(left, left_layout)
    else:
        left = gpu.load(left, layout=left_layout)
    right = gpu.load(right, layout=right_layout)
    if interpret:
        return total + jnp.dot(left, right, preferred_element_type=total.dtype)
    return gpu.mma(total, left, right)


def _as_left_operand(x: jax.Array, layout: Any) -> jax.Array:
    """Relabels an accumulator as an ``mma``'s left operand. The two layouts give each thread the
    same elements in the same order, but Mosaic GPU has no conversion between them."""
    from jax.experimental.mosaic.gpu import FragmentedArray

    gpu, target = _mosaic_gpu(), layout.to_mgpu()

    @gpu.inline_mgpu(
        arg_types=(gpu.Layout.WGMMA,), return_type=gpu.ShapeDtypeStruct(x.shape, x.dtype, layout)
    )
    def relabel(_: Any, array: Any) -> Any:
        registers = array.registers.reshape(target.registers_shape(array.shape))
        return FragmentedArray(_registers=registers, _layout=target, _is_signed=None)

    return relabel(x)


def gpu_copy_async(source: Ref, destination: Ref, interpret: bool) -> None:
    """Starts a ``cp.async`` from global to shared memory."""
    gpu = _mosaic_gpu()
    if interpret:
        destination[...] = source[...]
        return
    with _lowered_for_ampere():
        gpu.copy_gmem_to_smem(source, destination, oob_mode=gpu.OOBFillMode.PROMISE_IN_BOUNDS)


def gpu_wait_for_copies(interpret: bool) -> None:
    """Waits for every ``cp.async``, then for the whole warpgroup."""
    if not interpret:
        with _lowered_for_ampere():
            _mosaic_gpu().wait_gmem_to_smem(0)


@contextlib.contextmanager
def _lowered_for_ampere() -> Iterator[None]:
    """Every later GPU has ``cp.async`` too, but Pallas emits it only while the module under
    construction says that it is for Ampere."""
    from jax.extend.mlir import ir

    name, actual = "mosaic_gpu.arch_major", []

    def pretend(context: Any) -> None:
        attributes = context.module.operation.attributes
        actual.append(attributes[name])
        attributes[name] = ir.IntegerAttr.get(actual[-1].type, 8)

    def restore(context: Any) -> None:
        context.module.operation.attributes[name] = actual.pop()

    _mosaic_gpu().inline_mgpu()(pretend)()
    yield
    _mosaic_gpu().inline_mgpu()(restore)()


# Pallas's own forms of these add a barrier for the whole warpgroup, which a lone warp can't pass
# and the next arrival would only repeat.


def gpu_proxy_fence() -> None:
    """Orders the thread's plain accesses to shared memory before TMA's and the tensor cores'."""
    from jaxlib.mlir.dialects import nvvm

    _emit(lambda: nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta))


def gpu_wait_for_tensor_memory(access: Literal["load", "store"]) -> None:
    """Waits for the warp's loads from tensor memory, or for its stores to it."""
    from jaxlib.mlir.dialects import nvvm

    _emit(lambda: nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind[access.upper()]))


def gpu_sync_warp() -> None:
    from jax.experimental.mosaic.gpu import utils

    _emit(utils.warp_barrier)


def _emit(build: Callable[[], object]) -> None:
    @_mosaic_gpu().inline_mgpu()
    def emit(_: Any) -> None:
        build()

    emit()


def gpu_any_in_warp(flags: jax.Array, layout: Any) -> jax.Array:
    """Whether any of the flags that a warp holds is set. The warps of a warpgroup may disagree,
    so what depends on it must not wait for the others."""
    from jax.experimental.mosaic.gpu import FragmentedArray, utils
    from jaxlib.mlir.dialects import arith, nvvm, vector

    gpu = _mosaic_gpu()
    scalar = gpu.ShapeDtypeStruct((), jnp.bool_, gpu.Layout.WG_SPLAT(()))

    @gpu.inline_mgpu(arg_types=(layout,), return_type=scalar)
    def vote(_: Any, array: Any) -> Any:
        own = vector.extract(functools.reduce(arith.ori, array.registers.flat), [], [0])
        lanes = utils.c(0xFFFFFFFF, utils.dtype_to_ir_type(jnp.int32))
        return FragmentedArray.splat(nvvm.vote_sync(lanes, own, "any"), (), is_signed=False)

    return vote(flags)
