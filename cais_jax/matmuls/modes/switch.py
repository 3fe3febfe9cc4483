"""``mode="switch"``: GEMM kernels that load and reduce remote rows through the emulated switch."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from cais_jax.matmuls import local
from cais_jax.matmuls.local import GatherOperands, ScatterOperands
from cais_jax.matmuls.modes.interface import Implementation, StepResults
from cais_jax.matmuls.options import Arrays, DTypes, MatmulOptions
from cais_jax.switch.instructions import ld_cais, red_cais
from cais_jax.switch.rowwise import Route, Rowwise, exchange


class SwitchMode(Implementation):
    # In a merging switch, one band's loads and the next band's reductions fill opposite directions
    # of a link, so pairing them pays.
    default_tiles = 2
    uses_switch = True

    def step(
        self, options: MatmulOptions, scatter: ScatterOperands | None, gather: GatherOperands | None
    ) -> StepResults:
        """Runs the two GEMMs side by side, so that their requests compete for the same tables."""
        assert options.switch is not None
        reduce = Rowwise(_PartialSum(options), scatter.xs, scatter.ws) if scatter else None
        load = None
        if gather:
            multiply = _Products(options, gather.dtypes, gather.keep)
            load = Rowwise(multiply, (gather.shard,), gather.ws)
        return exchange(Route(options.axis_name, options.axis, options.switch), reduce, load)

    def all_gather(self, options: MatmulOptions, shard: Array, invariant: bool) -> Array:
        name = options.axis_name
        rows = ld_cais(shard, axis_name=name, switch=options.switch)
        # Every device holds the same rows by now, but only a collective can type them so.
        return lax.psum(jnp.where(lax.axis_index(name) == 0, rows, 0), name) if invariant else rows

    def reduce_scatter(self, options: MatmulOptions, terms: Array) -> Array:
        return red_cais(terms, axis_name=options.axis_name, switch=options.switch)


# The kernels' bodies are static arguments of `jit`, so they are classes that compare by value.
@dataclasses.dataclass(frozen=True)
class _PartialSum:
    options: MatmulOptions

    def __call__(self, xs: Arrays, ws: Arrays) -> Arrays:
        return (local.partial_sum(self.options, xs, ws),)


@dataclasses.dataclass(frozen=True)
class _Products:
    options: MatmulOptions
    dtypes: DTypes
    keep: bool

    def __call__(self, rows: Arrays, ws: Arrays) -> Arrays:
        return local.products(self.options, rows[0], ws, self.dtypes) + rows * self.keep
