"""``doctor``'s check of ``mode="nvlink"``, whose kernels wait for other GPUs."""

import jax
import numpy as np
from jax import Array, P
from jax.sharding import Mesh

import cais_jax
from cais_jax.matmuls.nvlink import support
from charm_cli._base.output import Row
from charm_cli.baselines.attention_case import check_error
from charm_jax import reference

SECONDS = 120  # With its compilation.
REPEATS = 3


def all_on_one_axis(mesh: Mesh) -> Mesh:
    return Mesh(sorted(mesh.devices.flat, key=lambda device: device.id), ("tensor",))


def why_unavailable(mesh: Mesh) -> str | None:
    return support.mesh_refusal(all_on_one_axis(mesh), mesh.size)


def accuracy(mesh: Mesh, shard: int = 1024, width: int = 1024, units: int = 1376) -> Row:
    """Both kernels against float64: the gather, and as its gradient the scatter. By default there
    are more tiles than multiprocessors on 4 GPUs or more."""
    rows, features = shard * mesh.size, units * mesh.size
    random = np.random.default_rng(0)
    x, w, d_out = (
        random.standard_normal(shape, np.float32).astype("bfloat16")
        for shape in ((rows, width), (width, features), (rows, features))
    )

    def layer(x: Array, w: Array) -> Array:
        return cais_jax.all_gather_matmul(x, w, axis_name="tensor", gather_axis=0, mode="nvlink")

    mapped = jax.shard_map(
        layer,
        mesh=all_on_one_axis(mesh),
        in_specs=(P("tensor"), P(None, "tensor")),
        out_specs=P(None, "tensor"),
    )

    @jax.jit
    def both(x: Array, w: Array, d_out: Array) -> tuple[Array, ...]:
        out, pull_back = jax.vjp(lambda x: mapped(x, w), x)
        return out, *pull_back(d_out)

    x64, w64, d_out64 = (each.astype(np.float64) for each in (x, w, d_out))
    expected = x64 @ w64, d_out64 @ w64.T
    error = max(
        reference.error(*pair)
        for _ in range(REPEATS)
        for pair in zip(both(x, w, d_out), expected, strict=True)
    )
    check_error("nvlink", error, "bfloat16")
    return {"error": error}
