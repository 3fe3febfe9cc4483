"""The `mma` kernels, compiled for Ampere and Ada."""

import os
import subprocess
import sys

import gpus
import numpy as np
import pytest

pytestmark = pytest.mark.h100


@pytest.fixture(autouse=True)
def new_enough_jax():
    gpus.skip_if_jax_is_too_old("ampere")


@pytest.mark.parametrize("arguments", ["a100 64+ 128", "ada 192 256"])
def test_compiles_without_spills(arguments):
    command = [sys.executable, "-m", "ampere_gpus", *arguments.split()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_an_accumulator_and_a_left_operand_order_their_registers_alike():
    """The kernels relabel the one as the other, which the interpreter can't check."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def owners(layout, shape=(128, 32)):
        """Each element's warp, lane, register, and place in the register."""
        tiled, registers = layout.tiling.tile_shape(shape), layout.registers_shape(shape)
        for element in np.ndindex(shape):
            index = layout.tiling.tile_indices(element)
            place = [
                [index[d] for d in dims]
                for dims in (layout.partitioned_warp_dims, layout.lane_dims)
            ]
            within = [i if size > 1 else 0 for i, size in zip(index, registers, strict=True)]
            assert [tiled[d] for d in layout.lane_dims] == [8, 4]
            yield place, np.ravel_multi_index(within, registers), index[layout.vector_dim]

    left = plgpu.Layout.MMA_LHS(np.float16).to_mgpu()
    assert list(owners(plgpu.Layout.WGMMA.to_mgpu())) == list(owners(left))
