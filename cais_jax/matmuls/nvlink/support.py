"""Where the kernels run, and on what. All else is refused at trace time, since it could hang."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from cais_jax.matmuls.options import MatmulOptions
from charm_jax._base import compat
from charm_jax.cluster.topology import Topology
from charm_jax.kernels.table import HOPPER
from charm_jax.sharding import meshes
from charm_jax.sharding.meshes import AnyMesh

NODE_SIZE = 8
# A tile's rows, and the terms that a step sums: sizes are multiples of these.
ROWS, DEPTH = 128, 64
OPERAND_DTYPES = "bfloat16", "float16"
RESULT_DTYPES = *OPERAND_DTYPES, "float32"


def mesh_refusal(mesh: AnyMesh, devices: int) -> str | None:
    """Why the kernels can't run among ``devices`` of the mesh's devices."""
    chip = meshes.chip_of(mesh, [])
    if not HOPPER.includes(chip):
        return f"it needs Hopper GPUs, not {chip}"
    if not multiprocessors(mesh):
        return f"the number of multiprocessors of {chip} can't be seen"
    if devices == 1:  # It is a plain matmul.
        return None
    if not compat.KERNELS_REACH_PEERS:
        return f"it needs jax 0.11.2 or later, not {jax.__version__}"
    if jax.process_count() > 1:
        return f"it needs one process, not {jax.process_count()}"
    # XLA's barrier spans the whole mesh, and not only the matmul's axis.
    if mesh.size > NODE_SIZE or (
        isinstance(mesh, Mesh) and Topology.from_mesh(mesh, mesh.axis_names).group_size < mesh.size
    ):
        return f"it needs a mesh within one node, and these {mesh.size} GPUs are on several"
    if isinstance(mesh, Mesh) and (ids := mesh.device_ids.ravel().tolist()) != sorted(ids):
        return f"it needs the mesh's GPUs in the order of their ids, not {ids}"
    return None


def multiprocessors(mesh: AnyMesh) -> int | None:
    """A kernel's thread blocks wait for each other, so it may have no more than this many."""
    device = mesh.abstract_mesh.abstract_device
    return None if device is None else device.num_cores


def check(options: MatmulOptions, operands: Sequence[Array], results: Sequence[jnp.dtype]) -> None:
    """Raises unless the kernels can run this call. It is made inside ``shard_map``."""
    mesh = meshes.find(None, [])
    assert mesh is not None
    refused = mesh_refusal(mesh, options.devices) or _call_refusal(options, operands, results)
    if refused:
        raise ValueError(f"mode='nvlink' can't serve: {refused}; use mode='auto'")


def _call_refusal(
    options: MatmulOptions, operands: Sequence[Array], results: Sequence[jnp.dtype]
) -> str | None:
    mesh = jax.sharding.get_abstract_mesh()
    if others := [name for name in mesh.axis_names if name not in mesh.manual_axes]:
        return f"it needs a shard_map over all of the mesh's axes, and {others} are left out"
    given = sorted({x.dtype.name for x in operands})
    if len(given) > 1 or given[0] not in OPERAND_DTYPES:
        return f"it needs operands that are all bfloat16 or all float16, not {' and '.join(given)}"
    for dtype in (*results, options.partial_dtype):
        if dtype is not None and dtype.name not in RESULT_DTYPES:
            return f"its results and partial sums are {', '.join(RESULT_DTYPES)}, not {dtype}"
    algorithms = lax.DotAlgorithm | lax.DotAlgorithmPreset
    if isinstance(options.precision, algorithms) or (
        options.precision in lax.DotAlgorithmPreset.__members__
    ):
        return f"its products are exact and summed in float32, not by {options.precision}"
    return None
