"""No Hopper kernel's machine code disturbs the registers of a running `wgmma`.

`sass.assert_at_full_speed` checks the default kernels. Here are the check's own tests, and the
other kernels that `bench kernel --tune` may choose. CI runs them with ptxas 13.0 as well.
"""

import re
from dataclasses import replace

import h100
import jax
import pytest
import sass
from tile_problems import Problem, both_passes
from wgmma_hazards import hazards

from charm_jax.kernels.pallas import PallasKernel, tuning

CAUSAL = Problem(queries=768, keys=768, heads=128, key_heads=64, right=0, carry=True)
LOOP = """
.L_x_0:
/*0000*/ {first} ;
/*0010*/ HGMMA.64x16x16.F32.BF16 R8, R4, gdesc[UR4], R8, gsb0 ;
/*0020*/ HGMMA.64x16x16.F32.BF16 R24, gdesc[UR8], R24, gsb0 ;
/*0030*/ WARPGROUP.DEPBAR.LE gsb0, {running} ;
/*0040*/ @P0 BRA `(.L_x_0) ;
/*0050*/ EXIT ;
"""


@pytest.mark.parametrize(
    ("first", "running", "disturbed"),
    [
        ("MOV R7, R1", "0x2", "left operand"),
        ("LDS.128 R1, [R0]", "0x2", "left operand"),
        ("SHFL.BFLY PT, R5, R1, 0x1, 0x1f", "0x2", "left operand"),
        ("FADD R1, R31, R2", "0x1", "accumulator"),
        ("STS.64 [R0], R23", "0x1", "accumulator"),
        ("MOV R1, R7", "0x2", None),
        ("MOV R7, R15", "0x1", None),
        ("FADD R1, R31, R2", "0x0", None),
    ],
)
def test_what_a_loops_next_turn_may_touch(first, running, disturbed):
    found = hazards(LOOP.format(first=first, running=running))
    assert found == [f"0000: {first} disturbs a running wgmma's {disturbed}"] * bool(disturbed)


def lowered(kernel, problem, select):
    run, arguments = both_passes(kernel, problem, jax.NamedSharding(h100.mesh(1, 1), jax.P()))
    return jax.jit(lambda *x: select(run(*x))).lower(*arguments)


@pytest.mark.h100
@pytest.mark.every_jax
def test_a_write_planted_in_the_forward_kernel_is_found():
    _, [kernel] = sass.compile(lowered(PallasKernel(), CAUSAL, lambda results: results[0]))
    assert hazards(kernel.sass) == []
    planted, count = re.subn(
        r"HGMMA\S+ R\d+, (R\d+),.*gsb0.*\n", r"\g<0>/*fff0*/ MOV \1, RZ ;\n", kernel.sass
    )
    assert len(hazards(planted)) == count > 0


RESULTS = {
    "forward": lambda results: results[0],
    "query_gradient": lambda results: results[1].query,
    "key_gradient": lambda results: results[1][1:3],
}


@pytest.mark.h100
@pytest.mark.slow
@pytest.mark.old_ptxas
@pytest.mark.parametrize(
    ("head_size", "name", "candidate"),
    [
        pytest.param(size, name, x, id=f"{size}-{name}-{getattr(x, name)}")
        for size in tuning.HEAD_SIZES
        for name, candidates in tuning.candidates(size).items()
        for x in candidates
    ],
)
def test_every_candidate_of_the_tuner(head_size, name, candidate):
    kernel = PallasKernel(tuning=candidate, deterministic=name.endswith("gradient"))
    _, kernels = sass.compile(lowered(kernel, replace(CAUSAL, head_size=head_size), RESULTS[name]))
    assert kernels and all(x.count("HGMMA") for x in kernels)
    assert [line for x in kernels for line in hazards(x.sass)] == []
