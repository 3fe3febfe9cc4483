"""Every private JAX API that the project uses, and every difference between JAX versions.

Look here first when a new JAX breaks something. Other code never compares versions, but reads a
named fact such as `GROUPS_OVERLAP`. This file has what concerns meshes, collectives and processes.

- `mosaic.py` and `cudnn.py` reach the kernels' back ends.
- `unchecked.py` hides a function from ``shard_map``'s checks of types.
- `vmaps.py` and `spmd_vmap.py` make ``shard_map`` work under a sharded ``vmap``.
- `equations.py` reads and rewrites jaxprs.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax import lax
from jax._src import core as private_core
from jax._src import distributed as private_distributed
from jax._src import mesh as private_mesh
from jax.experimental import xla_metadata

JAX_VERSION: tuple[int, ...] = jax.__version_info__
# Earlier, XLA's scheduler takes a group of collectives for a blocking call, whatever the flags.
GROUPS_OVERLAP = JAX_VERSION >= (0, 11, 1)
# Earlier, Mosaic GPU has no `mma` for Ampere and Ada, and its interpreter can't run our kernels.
HAS_MMA_KERNELS = JAX_VERSION >= (0, 12, 1)
# Earlier, a lone warp of a kernel can't name a mesh's axes, and so can't reach another device.
KERNELS_REACH_PEERS = JAX_VERSION >= (0, 11, 2)

Tree = TypeVar("Tree")

_barriers = itertools.count()


def mesh_is_on_cpu() -> bool:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.device_kind == "cpu"


def one_launch(collectives: Callable[..., Tree]) -> Callable[..., Tree]:
    """Has XLA:GPU start all the collectives of a function together, as one asynchronous call."""
    # XLA:CPU may start a later call's collectives before the last of an earlier one's, in
    # another order on each process, and gloo matches messages by their order alone.
    if not GROUPS_OVERLAP or mesh_is_on_cpu():
        return collectives
    source: Any = xla_metadata  # jax 0.10 has no such function here.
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


def varying_axes(tree: object) -> frozenset[str]:
    """The mesh axes over which any leaf is typed as varying; none without ``check_vma``."""
    return frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in jax.tree.leaves(tree)))


def vary(tree: Tree, axes: Iterable[str]) -> Tree:
    """Types every leaf as varying over ``axes``. Its transpose sums over the axes that it adds."""
    wanted = frozenset(axes)

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(wanted - varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)
