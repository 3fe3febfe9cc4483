"""Compiles for B200s on a machine that has none.

Mosaic GPU assembles for one generation a process, so the tests run this as a program:
`python -m blackwell_gpus CHECK` fails unless that check holds, and prints its figures.
"""

import re
import sys
from collections import Counter
from dataclasses import replace

import h100
import jax
import pytest
import sass
from tile_problems import Problem, both_passes

from charm_jax import compile_for, dot_product_attention
from charm_jax.kernels.pallas import PallasKernel

CAUSAL = Problem(queries=512, keys=512, heads=128, key_heads=64, right=0, carry=True)
# For each head size and kernel: a step's products, in instructions of 16 terms, and the most that a
# computing warp may issue in a step without the mask.
BUDGETS = {
    64: {"charm_forward": (2 * (4 + 8), 540), "charm_query_key_value_gradient": (8 + 24, 580)},
    128: {"charm_forward": (2 * (8 + 8), 540), "charm_query_key_value_gradient": (16 + 24, 650)},
}


def opcodes(instructions):
    return [x.partition(" ")[0].partition(".")[0] for x in instructions]


def without_rescaling(loop):
    """The forward loop less the branch that follows its vote, which few steps take."""
    names = opcodes(loop)
    if "VOTE" not in names:
        return loop
    start, end = names.index("BRA", names.index("VOTE")), len(names) - names[::-1].index("STTM")
    return loop[: start + 1] + loop[end:]


def loops():
    for size, budgets in BUDGETS.items():
        with compile_for("gb200", seq=1) as mesh:
            problem, sharding = replace(CAUSAL, head_size=size), jax.NamedSharding(mesh, jax.P())
            run, arguments = both_passes(PallasKernel(architecture="blackwell"), problem, sharding)
            _, kernels = sass.compile(jax.jit(run).lower(*arguments))
        sass.assert_at_full_speed(kernels, "UTCHMMA")
        assert {kernel.name for kernel in kernels} == set(budgets)
        for kernel in kernels:
            masked, plain = map(without_rescaling, kernel.loops("MUFU.EX2"))
            issuing = Counter(name for loop in kernel.loops("UTCHMMA") for name in opcodes(loop))
            print(f"heads of {size}, {kernel.name}: {issuing['UTCHMMA']} UTCHMMA;", end=" ")
            commonest = Counter(opcodes(plain)).most_common(8)
            print(f"{len(plain)} instructions, {len(masked)} masked;", commonest)
            products, most = budgets[kernel.name]
            assert issuing["UTCHMMA"] == products and len(plain) <= most
            # A warpgroup waits for ever if `setmaxnreg` asks for registers that the block lacks.
            assert kernel.registers == 168
            for opcode, allowed in (("UTCHMMA", 24), ("UTMAREDG", 168)):
                used = re.findall(r"\bR(\d+)", " ".join(map(" ".join, kernel.loops(opcode))))
                assert all(int(number) < allowed for number in used), "a warp overruns its share"
    with pytest.raises(RuntimeError, match="process of its own"), compile_for("h100", seq=1):
        x = jax.ShapeDtypeStruct((1, 128, 1, 64), "bfloat16", sharding=jax.P())
        jax.jit(dot_product_attention).lower(x, x, x).compile()


def step():
    from charm_models import build_step, preset

    with compile_for("b200", seq=2) as mesh:
        sizes = {"batch": 2, "length": 16_384, "dtype": "bfloat16"}
        config = preset("gpt3-350m", 16_384)
        run, state, batch = build_step(config, mesh, abstract=True, schedule="ring", **sizes)
        compiled, kernels = sass.compile(run.lower(state, batch))
    print(f"{h100.memory(compiled) / 2**30:.2f} GiB a device;", Counter(x.name for x in kernels))
    sass.assert_at_full_speed(kernels, "UTCHMMA")
    assert {x.name for x in kernels} == set(BUDGETS[64])


if __name__ == "__main__":
    {"loops": loops, "step": step}[sys.argv[1]]()
