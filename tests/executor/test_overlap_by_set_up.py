"""Which GPUs and jax versions hide transfers, and that the library says so where they don't."""

import contextlib
import functools
import os
import subprocess
import sys
import warnings

import h100
import jax
import jax.numpy as jnp
import opaque_kernels
import passes
import pytest
from jax import P

import cais_jax
import charm_jax
from charm_jax._base import compat, performance, xla_flags

pytestmark = [pytest.mark.h100, pytest.mark.every_jax]
KERNEL = rf"mosaic_gpu|{passes.MATMUL}"  # A Pallas kernel, or a product of the XLA kernel.


@pytest.fixture
def compile_with(monkeypatch):
    """Compiles as if `XLA_FLAGS` had held those flags from the start; gives the warnings too.
    They come from tracing, so each case has shapes or an axis that no other test has traced."""

    def compile_with(flags, function, *arguments, kernels=opaque_kernels.tracing):
        text = " ".join(f"--{name}={str(x).lower()}" for name, x in flags.items())
        monkeypatch.setenv("XLA_FLAGS", text)
        monkeypatch.setattr(performance, "_told", set())
        with warnings.catch_warnings(record=True) as caught, kernels():
            warnings.simplefilter("always", charm_jax.PerformanceWarning)
            lowered = jax.jit(function).lower(*arguments)
        told = [w for w in caught if "may not overlap" in str(w.message)]
        assert all(w.category is charm_jax.PerformanceWarning for w in told)
        assert all(w.filename == __file__ for w in told)
        return lowered.compile(flags | opaque_kernels.EMPTY_CALLS), tuple(
            str(w.message) for w in told
        )

    return compile_with


def both_passes(**options):
    def both(x):
        attend = functools.partial(charm_jax.dot_product_attention, axis_name="s", **options)
        out, back = jax.vjp(lambda *arrays: attend(*arrays), x, 2 * x, 3 * x)
        return out, back(out)

    return both


def shards(count, tokens=2048):
    return jax.ShapeDtypeStruct((1, count * tokens, 8, 128), jnp.bfloat16, sharding=P(None, "s"))


@pytest.mark.parametrize(
    ("tokens", "kernels"),
    [(2048, opaque_kernels.tracing), (32_768, contextlib.nullcontext)],
    ids=["combined by XLA", "too large to combine, on the real kernels"],
)
def test_a_ring_on_h100_needs_no_flag(compile_with, tokens, kernels):
    with charm_jax.compile_for("h100", s=4):
        program, told = compile_with(
            {}, both_passes(schedule="ring"), shards(4, tokens), kernels=kernels
        )
    order = h100.order(program)
    assert not told and h100.hidden(order) >= 6 and h100.exposed(order) <= 2, order


def test_several_routes_at_once_overlap_or_warn(compile_with):
    step = both_passes(schedule="remerge")
    with charm_jax.compile_for("h100", s=4):
        program, told = compile_with({}, step, shards(4))
        assert charm_jax.explain(step, shards(4))[0].warnings == told
    order = h100.order(program)
    assert (h100.exposed(order) > 2) == bool(told) == (not compat.GROUPS_OVERLAP), order
    assert all(f"add --{xla_flags.OVERLAP_LIMIT}=32 to XLA_FLAGS" in text for text in told)


@pytest.mark.parametrize(
    ("gpu", "flags", "overlaps"),
    [("a100", False, False), ("l20", False, False), ("l20", True, True), ("b200", False, True)],
)
def test_a_ring_overlaps_or_warns_on_each_gpu(compile_with, gpu, flags, overlaps):
    """Before jax 0.12.1, Ampere and Ada get the XLA kernel."""

    def attend(x):
        options = {"schedule": "ring", "axis_name": "s"}
        return charm_jax.dot_product_attention(x, x, x, **options)

    with charm_jax.compile_for(gpu, s=4):
        x = shards(4, 2048 if flags else 1024)
        program, told = compile_with(xla_flags.for_overlap() if flags else {}, attend, x)
        with opaque_kernels.tracing():
            (record,) = charm_jax.explain(attend, x)
    assert tuple(text for text in record.warnings if "overlap" in text) == told
    order = h100.order(program, KERNEL)
    assert len(told) == (not overlaps)
    assert told or (h100.hidden(order), h100.exposed(order)) == (3, 0), order
    assert all(f"add --{xla_flags.LATENCY_HIDING}=true to XLA_FLAGS" in text for text in told)


@pytest.mark.parametrize(
    ("gpu", "flags", "overlaps"),
    [("h100", False, True), ("a100", False, False), ("a100", True, True)],
)
def test_the_matmuls_overlap_or_warn(compile_with, gpu, flags, overlaps):
    def mlp(x, w):
        x = cais_jax.all_gather_matmul(x, w, axis_name="t", gather_axis=0)
        return cais_jax.matmul_reduce_scatter(x, w.T, axis_name="t", scatter_axis=0)

    with charm_jax.compile_for(gpu, t=4):
        x, w = (
            jax.ShapeDtypeStruct(
                (4096, 4096) if flags else (3072, 3072), jnp.bfloat16, sharding=spec
            )
            for spec in (P("t"), P(None, "t"))
        )
        program, told = compile_with(xla_flags.for_overlap() if flags else {}, mlp, x, w)
    order = h100.order(program, passes.MATMUL)
    assert (
        h100.hidden(order) >= 6 * overlaps and bool(h100.exposed(order)) == len(told) != overlaps
    ), order


ON_A100 = f"""
import warnings
import h100, jax, jax.numpy as jnp
import charm_jax
from charm_cli.runtime import startup

warnings.filterwarnings("error", "transfers may not overlap")
with startup.started(startup.DeviceFlags("seq=4"), absent_gpu="a100") as mesh, jax.set_mesh(mesh):
    x = jax.ShapeDtypeStruct((1, 4096, 8, 64), jnp.bfloat16, sharding=jax.P(None, "seq"))
    loss = lambda *x: jnp.square(charm_jax.dot_product_attention(*x, schedule="ring")).sum()
    program = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile()
print(h100.order(program, {KERNEL!r}))
"""


def test_the_command_sets_an_a100_up_to_hide_a_ring():
    path = os.pathsep.join(sys.path)
    environment = os.environ | {
        "PYTHONPATH": path,
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
    }
    run = subprocess.run(
        [sys.executable, "-c", ON_A100], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert h100.hidden(run.stdout) >= 6 and h100.exposed(run.stdout) <= 2, run.stdout
