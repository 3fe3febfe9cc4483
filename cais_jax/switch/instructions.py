"""``ld.cais`` and ``red.cais`` of whole arrays: kernels that do nothing but copy."""

import jax.numpy as jnp
from jax import Array

from cais_jax._base import axes
from cais_jax.switch.rowwise import Route, Rowwise, exchange, unchanged
from cais_jax.switch.settings import Switch, switch_or_default
from charm_jax._base.checks import whole_number
from charm_jax._base.overlap import AxisName


def ld_cais(x: Array, *, axis_name: AxisName, axis: int = 0, switch: Switch | None = None) -> Array:
    """Every device loads every other's ``x`` through the switch, and joins them along ``axis``.

    Equals ``lax.all_gather(x, axis_name, axis=axis, tiled=True)``. Its gradient is `red_cais`.
    """
    route, copy = _arguments(x, axis_name, axis, switch)
    _, (gathered,) = exchange(route, None, copy)
    return gathered[..., 0]


def red_cais(
    x: Array, *, axis_name: AxisName, axis: int = 0, switch: Switch | None = None
) -> Array:
    """Every device adds slice ``i`` of ``x`` along ``axis`` into device ``i``, through the switch.

    Equals ``lax.psum_scatter(x, axis_name, scatter_dimension=axis, tiled=True)``. Terms travel in
    the dtype of ``x`` and are summed in at least 32 bits. Its gradient is `ld_cais`.
    """
    route, copy = _arguments(x, axis_name, axis, switch)
    axes.check_divides(copy.rows[0], route.axis, route.axis_name)
    total, _ = exchange(route, copy, None)
    assert total is not None
    return total[..., 0].astype(copy.rows[0].dtype)


def _arguments(
    x: Array, axis_name: AxisName, axis: int, switch: Switch | None
) -> tuple[Route, Rowwise]:
    """Checks a call, and adds a last axis of 1 to ``x``, which `exchange` never joins or cuts."""
    x, axis_name = jnp.asarray(x), axes.mesh_axis(axis_name)
    if x.ndim == 0:
        raise ValueError("x is a scalar, so it has no axis to join or cut; make it [1]")
    axis = whole_number("axis", axis, -x.ndim, x.ndim - 1)
    x = axes.vary_together(x, axis_name)
    return Route(axis_name, axis % x.ndim, switch_or_default(switch)), Rowwise(
        unchanged, (x[..., None],)
    )
