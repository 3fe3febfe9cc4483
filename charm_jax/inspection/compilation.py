"""`compile_for`: a mesh of GPUs that need not exist."""

import contextlib
from collections.abc import Iterator

import jax
from jax.sharding import AxisType, Mesh

from charm_jax.cluster import absent_gpus


@contextlib.contextmanager
def compile_for(
    gpu: str,
    /,
    *,
    devices_per_node: int | None = None,
    axis_types: AxisType | tuple[AxisType, ...] = AxisType.Auto,
    **axes: int,
) -> Iterator[Mesh]:
    """Gives a mesh of GPUs that need not exist, and sets it as ``jax.set_mesh`` does.

    Inside, ``jax.jit(step).lower(*shapes).compile()`` and `explain` work, and nothing can run.
    It needs ``ptxas`` and JAX's CUDA plugin, of jaxlib's own version.

    Args:
      gpu: ``"a100"``, ``"l20"`` (Ada), ``"h100"``, ``"h200"``, ``"b200"`` or ``"gb200"``. A process
        can compile kernels for only one generation.
      devices_per_node: those that share fast links: by default 8, but 4 for ``"l20"`` and 72 for
        ``"gb200"``. Neighbours on the last axis share a node.
      axis_types: one for all the axes, or one for each.
      **axes: each axis's size, in order, as in ``data=2, seq=16``.
    """
    mesh = absent_gpus.mesh(gpu, axes, devices_per_node, axis_types)
    with jax.set_mesh(mesh), absent_gpus.kernels_lowered_for(mesh):
        try:
            yield mesh
        except AttributeError as error:  # What JAX meets when it runs a program that has no device.
            if "Executable' object has no attribute" not in str(error):
                raise
            raise RuntimeError(
                "nothing can run inside compile_for, whose GPUs don't exist; make arrays before"
                " it, or use jax.eval_shape and jax.ShapeDtypeStruct"
            ) from error
        except jax.errors.JaxRuntimeError as error:
            if not absent_gpus.is_another_generations(error):
                raise
            raise RuntimeError(
                f"a kernel can't be assembled for {gpu}: Mosaic GPU keeps to the generation that a"
                " process first compiled for, so compile for each in a process of its own"
            ) from error
