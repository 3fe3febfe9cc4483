"""Every private JAX API that the project uses, and every difference between JAX versions."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import config as private_config
from jax._src import core as private_core
from jax._src import distributed as private_distributed
from jax._src import mesh as private_mesh
from jax.experimental import xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

JAX_VERSION: tuple[int, ...] = jax.__version_info__

Tree = TypeVar("Tree")

_barriers = itertools.count()


def one_launch(collectives: Callable[..., Tree]) -> Callable[..., Tree]:
    """Has XLA:GPU start all the collectives of a function together, as one asynchronous call."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is not None and device.device_kind == "cpu":
        # XLA:CPU may start a later call's collectives before the last of an earlier one's, in
        # another order on each process, and gloo matches messages by their order alone.
        return collectives
    source: Any = xla_metadata
    if not hasattr(source, "xla_metadata_call"):  # jax 0.10
        from jax.experimental import scheduling_groups

        source = scheduling_groups
    return source.xla_metadata_call(collectives, _collectives_group="", inlineable="false")


def ambient_concrete_mesh() -> jax.sharding.Mesh | None:
    """The mesh of ``jax.set_mesh`` with its devices, which the public API hides under ``jit``."""
    mesh = private_mesh.get_concrete_mesh()
    return None if mesh is None or mesh.empty else mesh


def wait_for_processes(timeout_seconds: int = 3600) -> None:
    """A barrier through the coordinator, which, unlike a collective, waits out a long compile."""
    client = private_distributed.global_state.client
    assert client is not None, "jax.distributed is not initialised"
    client.wait_at_barrier(f"charm_jax_{next(_barriers)}", 1000 * timeout_seconds)


def vmapped_axes(sizes: Mapping[str, int]) -> AbstractContextManager[Any]:
    """Rebinds the names of ``vmap``'s axes, which are lost by the time a custom VJP runs."""
    return private_core.extend_axis_env_nd(sizes.items())


def varying_axes(tree: Any) -> frozenset[str]:
    """The mesh axes over which any leaf is typed as varying; none without ``check_vma``."""
    return frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in jax.tree.leaves(tree)))


def vary(tree: Tree, axes: Iterable[str]) -> Tree:
    """Types every leaf as varying over ``axes``. Its transpose sums over the axes that it adds."""
    wanted = frozenset(axes)

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(wanted - varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


# Interpreted Pallas kernels under shard_map.


@functools.partial(jax.jit, static_argnums=0)
def call_unchecked(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a hashable function without collectives, hiding it from ``check_vma``.

    An interpreted ``pallas_call`` fails that check. Results vary as the arguments do.
    """
    leaves, tree = jax.tree.flatten(arguments)
    with _unchecked_scope():
        shapes = jax.eval_shape(function, *jax.tree.unflatten(tree, map(_plain, leaves)))

    def flat(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves)))

    results = _unchecked.bind(*leaves, function=flat)
    return vary(jax.tree.unflatten(jax.tree.structure(shapes), results), varying_axes(leaves))


@contextlib.contextmanager
def _unchecked_scope() -> Iterator[None]:
    """Explicit axes left outside a partly manual ``shard_map`` trip the interpreter as well."""
    mesh = jax.sharding.get_abstract_mesh()
    types = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
    relaxed = jax.sharding.use_abstract_mesh(mesh.update_axis_types(types))
    with private_config._check_vma(False), relaxed:
        yield


def _plain(value: Any) -> jax.core.ShapedArray:
    return jax.core.ShapedArray(value.shape, value.dtype)


def _shapes(*avals: Any, function: Callable[..., Any]) -> list[Any]:
    with _unchecked_scope():
        return list(map(_plain, jax.eval_shape(function, *map(_plain, avals))))


def _lower(context: Any, *values: Any, function: Callable[..., Any]) -> Any:
    with _unchecked_scope():
        plain = context.replace(avals_in=list(map(_plain, context.avals_in)))
        return mlir.lower_fun(function, multiple_results=True)(plain, *values)


def _batch(values: Any, axes: Any, *, function: Callable[..., Any]) -> tuple[Any, list[int]]:
    size = next(v.shape[axis] for v, axis in zip(values, axes, strict=True) if axis is not None)
    stacked = [batching.bdim_at_front(v, a, size) for v, a in zip(values, axes, strict=True)]
    results = _unchecked.bind(*stacked, function=lambda *xs: lax.map(lambda x: function(*x), xs))
    return results, [0] * len(results)


_unchecked = Primitive("call_unchecked")
_unchecked.multiple_results = True
_unchecked.def_impl(lambda *values, function: function(*values))
_unchecked.def_abstract_eval(_shapes)
mlir.register_lowering(_unchecked, _lower)
batching.primitive_batchers[_unchecked] = _batch


# Mosaic GPU.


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
        call = mpmd._mpmd_map(
            [(mesh, body)], tuple(results), input_output_aliases=aliases, **options
        )
        return call(*operands)


def gpu_load(ref: Any, layout: Any) -> jax.Array:
    """Reads an untiled ref, in global or shared memory, into a register layout."""
    index = ((),) if JAX_VERSION < (0, 11) else ()
    return _mosaic_gpu().load(ref, *index, layout=layout, optimized=False)


def gpu_store(ref: Any, value: jax.Array) -> None:
    """Writes registers to an untiled ref, however the warp's addresses fall."""
    store = getattr(_mosaic_gpu(), "store", None)
    if store is None:  # before jax 0.12.1, where assignment is as lenient
        ref[...] = value
    else:
        store(ref, value, optimized=False)


def gpu_swizzle(dtype: Any) -> tuple[Any, Any]:
    """The transforms of a matrix in shared memory, in tiles of 8 rows of 128 bytes."""
    gpu = _mosaic_gpu()
    return gpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), gpu.SwizzleTransform(128)


def gpu_store_swizzled(ref: Any, matrix: jax.Array) -> None:
    """Writes a matrix to shared memory and does nothing else: assignment would also load the old
    value, and wait for the whole warpgroup before and after."""
    gpu = _mosaic_gpu()

    @gpu.inline_mgpu(arg_types=(gpu.RefType(gpu_swizzle(matrix.dtype)), gpu.Layout.WGMMA))
    def store(_: Any, tiles: Any, array: Any) -> None:
        array.store_tiled(tiles, swizzle=128)

    store(ref, matrix)


def gpu_accumulate(
    body: Callable[[Any], Any], start: jax.Array, interpret: bool
) -> tuple[jax.Array, Any]:
    """Runs ``body(accumulator holding start)``, then waits for its wgmmas. Returns the
    accumulator's value and the body's result.

    The interpreter can't store to an accumulator, so there ``start`` is added afterwards.
    """
    from jax.experimental import pallas

    def scoped(total: Any) -> tuple[jax.Array, Any]:
        if not interpret:
            total[...] = start
        result = body(total)
        return (total[...] + start if interpret else total[...]), result

    return pallas.run_scoped(scoped, _mosaic_gpu().ACC(start.shape, start.dtype))


# The interpreter has neither `mma` nor `cp.async`; there they are a plain product and a plain copy.


def gpu_mma(total: jax.Array, left: Any, right: Any, interpret: bool) -> jax.Array:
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
    """An accumulator's layout and a left operand's give each thread the same elements in the same
    order, but Mosaic GPU has no conversion between them."""
    from jax.experimental.mosaic.gpu import FragmentedArray

    gpu, target = _mosaic_gpu(), layout.to_mgpu()

    @gpu.inline_mgpu(
        arg_types=(gpu.Layout.WGMMA,), return_type=gpu.ShapeDtypeStruct(x.shape, x.dtype, layout)
    )
    def relabel(_: Any, array: Any) -> Any:
        registers = array.registers.reshape(target.registers_shape(array.shape))
        return FragmentedArray(_registers=registers, _layout=target, _is_signed=None)

    return relabel(x)


def gpu_copy_async(source: Any, destination: Any, interpret: bool) -> None:
    """Starts a ``cp.async`` from global to shared memory."""
    gpu = _mosaic_gpu()
    if interpret:
        destination[...] = source[...]
    else:
        gpu.copy_gmem_to_smem(source, destination, oob_mode=gpu.OOBFillMode.PROMISE_IN_BOUNDS)


def gpu_wait_for_copies(interpret: bool) -> None:
    """Waits for every ``cp.async``, then for the whole warpgroup."""
    if not interpret:
        _mosaic_gpu().wait_gmem_to_smem(0)
