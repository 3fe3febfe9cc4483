"""`fuse(fn)` against `fn` itself, and what it reports."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import traffic
from cais.graph import blocks
from cais.graph.blocks import STREAM, gather, normal, scatter
from cais.helpers import mesh_of, settings, value_and_cotangents
from jax import P, lax
from line_counts import lines_run

import cais_jax
from cais_jax.graph import chains
from cais_jax.graph.program import Program

BOTH = ("psum_scatter", "all_gather")
WEIGHTS = blocks.weights(width=5, heads=2, head_dim=3, hidden=4)


def assert_close(ours, theirs):
    def close(a, b):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5 * np.abs(b).max(), strict=True)

    jax.tree.map(close, ours, theirs)


def on_blocks(function, layers=(), check_vma=True):
    """Values and gradients of ``function(x, w)``, whose weights lead with ``layers``."""
    w = {name: normal(i, layers + shape) for i, (name, (shape, _)) in enumerate(WEIGHTS.items())}
    specs = {name: P(*[None] * len(layers), *spec) for name, (_, spec) in WEIGHTS.items()}
    mapped = jax.shard_map(
        function,
        mesh=mesh_of(data=2, t=2),
        in_specs=(STREAM, specs),
        out_specs=STREAM,
        check_vma=check_vma,
    )
    return value_and_cotangents(mapped, (normal(20, (4, 6, 5)), w), normal(21, (4, 6, 5)))


@functools.cache
def plain_block():
    return on_blocks(blocks.block)


@pytest.mark.parametrize(
    ("mode", "tiles", "check_vma"),
    [
        ("overlap", None, True),
        ("overlap", 2, False),
        pytest.param("barrier", None, True, marks=pytest.mark.slow),
        pytest.param("switch", None, True, marks=pytest.mark.slow),
    ],
)
def test_a_block_with_norms_before_and_after(mode, tiles, check_vma):
    found = []
    fused = cais_jax.fuse(blocks.block, tiles=tiles, report=found.extend, **settings(mode))
    assert_close(on_blocks(fused, check_vma=check_vma), plain_block())
    assert [(each.fused, each.collectives, each.matmuls, each.tiles) for each in found] == [
        (True, BOTH[1:], 3, 1),
        (True, BOTH, 3, tiles or (2 if mode == "switch" else 1)),
        (True, BOTH[:1], 1, 1),
    ]
    assert "blocks.py" in found[1].sources[0] and "rsqrt" in found[1].between


@pytest.mark.slow
def test_blocks_under_scan_and_checkpoint():
    def layers(x, w):
        return lax.scan(lambda x, w: (jax.checkpoint(blocks.block)(x, w), None), x, w)[0]

    found = []
    fused = cais_jax.fuse(layers, tiles=3, report=found.extend)
    assert_close(on_blocks(fused, (2,)), on_blocks(layers, (2,)))
    assert [each.fused for each in found] == [True] * 3


# The rest use a small function of ``x [B, T, K/t]``, ``s [B, T/t, D]``, ``a [K/t, D]`` and
# ``b [D, K/t]``, which gives arrays like ``x`` and ``s``. T/t and D are equal, to invite mix-ups.
COLUMNS, ROWS = P(None, None, "t"), P(None, "t")
OPERANDS = [normal(i, shape) for i, shape in enumerate([(2, 8, 6), (2, 8, 4), (6, 4), (4, 6)])]


def mapped(function):
    specs = {"in_specs": (COLUMNS, ROWS, P("t"), ROWS), "out_specs": (COLUMNS, ROWS)}
    return jax.shard_map(function, mesh=mesh_of(t=2), **specs)


def both_passes(function):
    return value_and_cotangents(mapped(function), OPERANDS, (OPERANDS[0], OPERANDS[1]))


def findings(function, operands=OPERANDS, **options):
    found = []
    jax.eval_shape(mapped(cais_jax.fuse(function, report=found.extend, **options)), *operands)
    return found


def around(middle):
    def function(x, s, a, b):
        s = middle(scatter(x @ a), s)
        return gather(s) @ b, s

    return function


@jax.custom_jvp
def straight_through(x, scale):
    return jnp.round(x * scale)


straight_through.defjvp(lambda xs, dxs: (straight_through(*xs), 3 * dxs[0] + xs[0] * dxs[1]))


def many_row_wise_operations(h, s):
    kept = jax.random.bernoulli(jax.random.key(0), 0.7, h.shape)
    h = jnp.where(kept, straight_through(h, s[0, :, :1]), jax.nn.relu(h)) + s.mean(1, keepdims=True)
    left, right = jnp.split(jax.checkpoint(lambda h, s: jnp.tanh(h) * s)(h, s), 2, -1)
    pairs = jnp.concatenate([right, left[..., ::-1]], -1).reshape(2, 4, 2, 2).swapaxes(0, 1)
    h = jnp.cumsum(pairs - pairs.max(-1, keepdims=True), 2).swapaxes(0, 1).reshape(h.shape)
    return jax.nn.softmax(h @ s[0]) + h[..., 1, None] * jnp.arange(4.0)[:, None]


def unusual_matmuls(x, s, a, b):
    flat = x.reshape(-1, 3)
    s += scatter(((flat @ a).astype(jnp.float32) + jnp.sin(flat) @ b.T).reshape(2, 8, 4))
    y = (gather(s).reshape(-1, 4) @ b).reshape(x.shape)
    y += lax.dot_general(a, gather(s), (((1,), (2,)), ((), ()))).transpose(1, 2, 0)
    h = lax.psum_scatter(jnp.einsum("kd,btk->dbt", a, y), "t", scatter_dimension=2, tiled=True)
    return y, h.transpose(1, 2, 0)


def under_control_flow(x, s, a, b):
    layer = jax.checkpoint(jax.jit(around(jnp.add)))

    def turn(carry, taken):
        return lax.cond(taken, lambda x, s: layer(x, s, a, b), lambda *c: c, *carry), None

    return lax.scan(turn, (x, s), jnp.array([True, False, True]))[0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (around(many_row_wise_operations), [(BOTH, 2)]),
        (unusual_matmuls, [(BOTH, 4), (BOTH[:1], 1)]),
        (under_control_flow, [(BOTH, 2)]),
    ],
    ids=["row-wise operations", "unusual matmuls", "control flow"],
)
def test_chains_in_uneven_bands(function, expected):
    found = []
    fused = cais_jax.fuse(function, mode="auto", tiles=3, report=found.extend)
    assert_close(both_passes(fused), both_passes(function))
    assert [(each.collectives, each.matmuls) for each in found if each.fused] == expected


@jax.custom_vjp
def opaque(h):
    return h


opaque.defvjp(lambda h: (h, None), lambda _, dh: (dh / jnp.linalg.norm(dh),))
own_rule = jax.custom_vjp(scatter)
own_rule.defvjp(lambda h: (scatter(h), None), lambda _, dh: (gather(dh),))


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda h, s: h - h.mean(1, keepdims=True), "reduce_sum is not known to keep the rows"),
        (lambda h, s: jnp.cumsum(h, 1), "cumsum"),
        (lambda h, s: h[:, ::-1], "rev"),
        (lambda h, s: jnp.roll(h, 1, 1), "slice"),
        (lambda h, s: h + h.mT, "add"),
        (lambda h, s: h.mT, "not along the rows"),
        (lambda h, s: h.reshape(4, 2, 4).swapaxes(0, 1), "reshape"),
        (lambda h, s: h.mT @ s[0], "dot_general"),
        (lambda h, s: opaque(h), "custom_vjp"),
    ],
)
def test_ends_stay_apart_where_rows_mix(middle, reason):
    first, second = findings(around(middle), tiles=2)
    assert first.fused and second.fused and first.collectives + second.collectives == BOTH
    assert reason in second.reason and reason in str(second)


@pytest.mark.parametrize("weight", [lambda s: s, jnp.sin], ids=["directly", "through another"])
def test_a_weight_that_depends_on_the_sum_parts_the_ends(weight):
    def function(x, s, a, b):
        s += scatter(x @ a)
        return x * lax.dot_general(gather(s), weight(s), (((2,), (2,)), ((), ()))).sum(), s

    assert "depends on its own result" in findings(function, tiles=2)[1].reason


def test_a_rule_that_mixes_rows_is_refused():
    centred = jax.custom_jvp(lambda h: h)
    centred.defjvp(lambda hs, dhs: (hs[0], dhs[0] - dhs[0].mean(1, keepdims=True)))
    with pytest.raises(ValueError, match=r"can't run on a band of rows .* pass tiles=1"):
        both_passes(cais_jax.fuse(around(lambda h, s: centred(h)), tiles=2))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, s, a, b: (x, scatter(jnp.tanh(x @ a))), "the result of tanh"),
        (lambda x, s, a, b: (x * (y := x @ a).sum(), scatter(y)), "used elsewhere"),
        (lambda x, s, a, b: (x, scatter(x @ jnp.stack([a, a]))), "batch axes"),
        (lambda x, s, a, b: (jnp.exp(gather(s)) @ b, s), "exp reads the gathered rows"),
        (lambda x, s, a, b: (x, (x @ a)[:, :4] * lax.all_gather(s, "t").sum()), "tiled=True"),
        (lambda x, s, a, b: (x, s @ lax.all_gather(a[:2], "t", tiled=True)), "FSDP"),
        (lambda x, s, a, b: (x, s * (s @ gather(b)).sum()), "the last axis"),
        (lambda x, s, a, b: (gather(s.astype("float8_e5m2")).astype(b.dtype) @ b, s), "8 bits"),
        (lambda x, s, a, b: (x, own_rule(x @ a)), "inside a custom_vjp"),
    ],
)
def test_other_collectives_are_left_with_a_reason(function, reason):
    (found,) = findings(function)
    assert not found.fused and reason in found.reason and reason in str(found)
    theirs, ours = (
        traffic.sends(mapped(f), *OPERANDS) for f in (function, cais_jax.fuse(function))
    )
    assert ours == theirs


def test_casts_keep_the_dtypes_and_never_widen_the_wire():
    def function(x, s, a, b):
        s += scatter((x @ a).astype(jnp.bfloat16))
        narrow = gather(s).astype(jnp.bfloat16)
        return narrow @ b.astype(jnp.bfloat16) + narrow.astype(jnp.float32) @ b, s

    def both(function, *operands):
        value, pull_back = jax.vjp(mapped(function), *operands)
        return value, pull_back(value)

    plain, fused = (functools.partial(both, f) for f in (function, cais_jax.fuse(function)))
    assert jax.eval_shape(fused, *OPERANDS) == jax.eval_shape(plain, *OPERANDS)
    sent = traffic.sends(fused, *OPERANDS)
    assert [each.size // np.prod(each.shape) for each in sent] == [2] * 4


@pytest.mark.parametrize(
    ("casts", "is_fused"),
    [
        (("float8_e4m3fn", "float32"), False),
        (("float8_e4m3fn",), False),
        (("bfloat16", "float32"), False),
        (("float16", "bfloat16"), False),
        (("bfloat16", "float32", "bfloat16"), True),
    ],
)
def test_a_cast_that_rounds_is_never_dropped(casts, is_fused):
    def function(x, s, a, b):
        def cast(h):
            return functools.reduce(lambda h, dtype: h.astype(dtype), casts, h)

        return cast(gather(s)).astype(b.dtype) @ b, scatter(cast(x @ a)).astype(s.dtype)

    found = []
    fused = cais_jax.fuse(function, report=found.extend)
    ours, theirs = jax.jit(lambda *xs: [mapped(f)(*xs) for f in (fused, function)])(*OPERANDS)
    assert_close(ours, theirs)
    assert [each.fused for each in found] == [True, is_fused]
    assert is_fused or "first rounded to" in found[1].reason


def layers_in_a_row(x, s, a, b, count):
    for _ in range(count):
        s += scatter(x @ a)
        x = jnp.tanh(gather(s) @ b)
    return x, s


def gathers_of_one_sum(x, s, a, b, count):
    s = jnp.cumsum(scatter(x @ a), 1)
    for _ in range(count):
        s = jnp.sin(jnp.cos(s) + s)
        x += gather(s) @ b
    return x, s


@pytest.mark.parametrize("function", [layers_in_a_row, gathers_of_one_sum])
def test_the_search_for_chains_grows_as_the_program_does(function):
    work = {}

    def search(*shards):
        for count in (16, 64):
            traced = jax.make_jaxpr(functools.partial(function, count=count))(*shards)
            work[count], (_, left) = lines_run(lambda x=traced: chains.find(Program(x, bool)))
            assert not left
        return shards[:2]

    jax.eval_shape(mapped(search), *OPERANDS)
    assert work[64] < 4.2 * work[16]


def test_any_arguments_and_side_effects():
    heard = []

    def function(x, s, a, b, *, label):
        jax.debug.callback(lambda: heard.append(label))
        return around(jnp.add)(x, s, a, b)

    fused = functools.partial(cais_jax.fuse(function), label="once a device")
    jax.block_until_ready(jax.jit(mapped(fused))(*OPERANDS))
    jax.effects_barrier()
    assert heard == ["once a device"] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cais_jax.fuse(jnp.sin)(1.0), r"write jax.shard_map\(cais_jax.fuse"),
        (lambda: cais_jax.fuse(3), "give a function"),
        (lambda: cais_jax.fuse(jnp.sin, report=True), "report is True; give a function"),
        (lambda: cais_jax.fuse(jnp.sin, mode="fast"), "unknown mode"),
        (lambda: cais_jax.fuse(jnp.sin, switch=cais_jax.Switch()), "pass mode='switch'"),
        (lambda: cais_jax.fuse(jnp.sin, mode="barrier", tiles=2), "pass tiles=None"),
        (lambda: findings(around(jnp.add), tiles=5), "from 1 to 4"),
    ],
)
def test_errors_name_the_fix(call, message):
    with pytest.raises(ValueError, match=message):
        call()
