"""Compiles a program for a GPU with each Pallas kernel left as an empty call.

Tracing, lowering and assembling the kernels is most of the time that compiling takes. To XLA a
kernel is a custom call whatever is inside it, so fusions, the order of transfers and memory can be
read without. The calls keep their kernels' names, operands, results and aliases.
"""

import contextlib
import tempfile
from unittest import mock

import jax
from jax import lax

from charm_jax._base import compat, xla_flags
from charm_jax.kernels.pallas import launch

_folder = tempfile.TemporaryDirectory()
EMPTY_CALLS = {"xla_gpu_mock_custom_calls": True}
# For an H100, which from jax 0.11.2 needs no flag to hide transfers. XLA's own kernels are
# assembled once for all of a process's programs.
OPTIONS = {
    **EMPTY_CALLS,
    **({} if compat.GROUPS_OVERLAP else xla_flags.for_overlap()),
    "xla_gpu_kernel_cache_file": f"{_folder.name}/kernels",
    "xla_gpu_autotune_level": 0,
}
_emptied = jax.make_user_context(False)  # Keeps these traces apart from others in JAX's caches.


def _empty_call(body, mesh, operands, results, aliases, name, **_):
    call = jax.ffi.ffi_call(
        f"mosaic_gpu_without_{name}",
        results,
        input_output_aliases=dict(aliases),
        vmap_method="broadcast_all",
    )
    return call(*operands)


def _empty_sort(keys, is_stable):
    """A work list's sort is as opaque, and XLA assembles each one anew."""
    result = jax.ShapeDtypeStruct(keys.shape, keys.dtype)
    how = {"input_output_aliases": {0: 0}, "vmap_method": "broadcast_all"}
    return compat.vary(jax.ffi.ffi_call("no_sort", result, **how)(keys), compat.varying_axes(keys))


@contextlib.contextmanager
def tracing():
    """Compile what is traced in here with `OPTIONS`."""
    with (
        _emptied(True),
        mock.patch.object(launch, "gpu_kernel", _empty_call),
        mock.patch.object(lax, "sort", _empty_sort),
    ):
        yield


def lower(jitted, *arguments):
    with tracing():
        return jitted.lower(*arguments)


def compile(jitted, *arguments):
    return lower(jitted, *arguments).compile(OPTIONS)
