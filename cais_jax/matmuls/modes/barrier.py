"""``mode="barrier"``: whole matmuls, before or after XLA's own collectives. The baseline."""

from jax import lax

from cais_jax._base.dtypes import widen
from cais_jax.matmuls.local import GatherOperands, ScatterOperands, partial_sum, products
from cais_jax.matmuls.modes.interface import Implementation, StepResults
from cais_jax.matmuls.options import MatmulOptions


class BarrierMode(Implementation):
    takes_tiles = False

    def step(
        self, options: MatmulOptions, scatter: ScatterOperands | None, gather: GatherOperands | None
    ) -> StepResults:
        name, axis = options.axis_name, options.axis
        total = None
        # XLA refuses to scatter or gather along an empty axis.
        if scatter:
            partial = partial_sum(options, *scatter)
            if partial.shape[axis]:
                partial = lax.psum_scatter(partial, name, scatter_dimension=axis, tiled=True)
            total = widen(partial)
        if gather is None:
            return total, ()
        rows = gather.shard
        if rows.shape[axis]:
            rows = lax.all_gather(rows, name, axis=axis, tiled=True)
        outputs = products(options, rows, gather.ws, gather.dtypes)
        return total, (*outputs, rows) if gather.keep else outputs

    def splits_all_reduce(self, options: MatmulOptions, scatter: ScatterOperands) -> bool:
        return False
