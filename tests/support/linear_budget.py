"""Compiles both passes of `linear_attention` for 16 H100, and counts what one device does.

    python tests/support/linear_budget.py                  # the table of docs/results/linear.md
    python tests/support/linear_budget.py zigzag --list    # one column, and its instructions

The call is Qwen3.5's: 131,072 tokens, 16 key heads and 32 value heads of 128, in bfloat16.
"""

import argparse
import os
import re

import h100
import jax
import jax.numpy as jnp
import sass
import step_budget

import charm_jax

CASES = {
    "zigzag": {"layout": "zigzag"},
    "packed": {"layout": "zigzag", "packed": True},
    "contiguous": {"layout": "contiguous"},
    "snake": {"layout": "snake"},
    "xla": {"layout": "zigzag", "implementation": "xla"},
}


def program(mesh, length=131_072, packed=False, **options):
    """A function that gives the output and the gradients, and its abstract arguments."""

    def both(d_out, ids, *inputs):
        def call(*inputs):
            return charm_jax.linear_attention(*inputs, segment_ids=ids, mesh=mesh, **options)

        out, pull_back = jax.vjp(call, *inputs)
        return out, pull_back(d_out)

    def array(dtype, *rest):
        sharding = jax.NamedSharding(mesh, jax.P(None, "seq"))
        return jax.ShapeDtypeStruct((1, length, *rest), dtype, sharding=sharding)

    key, value = (array(jnp.bfloat16, heads, 128) for heads in (16, 32))
    ids, gate = array(jnp.int32) if packed else None, array(jnp.float32, 32)
    return jax.jit(both), (value, ids, key, key, value, gate, gate)


def launches(compiled):
    """The instructions that start a kernel or a transfer, in order."""
    found = step_budget._unrolled(step_budget.parse(compiled.as_text()))
    return [each for each in found if not each.opcode.endswith("-done")]


def bytes_outside_kernels(compiled):
    others = (each for each in launches(compiled) if not each.attention_pass)
    return sum(map(step_budget._bytes_touched, others))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--list", action="store_true", help="also list instructions and kernels")
    arguments = parser.parse_args()
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    for name in arguments.cases or CASES:
        function, arrays = program(h100.mesh(2, 8), **CASES[name])
        compiled, kernels = sass.compile(function.lower(*arrays))
        started = launches(compiled)
        for each in started if arguments.list else ():
            shape = re.sub(r"\{[^}]*\}", "", each.shape)[-60:]
            moved = step_budget._bytes_touched(each) / 1e6
            print(f"{moved:8.1f} MB {each.name:40} {shape:60} {each.source[-40:]}")
        for kernel in kernels if arguments.list else ():
            print(f"{kernel.name}: {kernel.registers} registers, {kernel.spilled_bytes} B spilled")
        backward = [x for x in started if "transpose(" in x.source]
        of_backward = sum(map(step_budget._bytes_touched, backward))
        inside = sum(step_budget._bytes_touched(x) for x in started if x.attention_pass)
        print(
            f"{name}: {len(started)} launches,"
            f" {bytes_outside_kernels(compiled) / 1e9:.2f} GB outside the kernels,"
            f" {inside / 1e9:.2f} GB of the kernels' operands and results,"
            f" {of_backward / 1e9:.2f} GB of both in the backward pass,"
            f" {sum(kernel.spilled_bytes for kernel in kernels)} bytes spilled,"
            f" {h100.memory(compiled) / 1e9:.2f} GB of memory, order {h100.order(compiled)[:60]}"
        )


if __name__ == "__main__":
    main()
