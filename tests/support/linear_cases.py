"""Cases of `linear_attention`: their arrays, and the call's errors against the recurrence."""

import contextlib
import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import charm_jax
from charm_jax import reference

STATES = ("initial_state", "d_state", "state")
# Of the largest expected value. bfloat16 rounds to 2⁻⁹, and a gradient passes several roundings.
TOLERANCE = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


@dataclass(frozen=True)
class Case:
    tokens: int
    shards: int = 1
    layout: str = "contiguous"
    how: str = "auto"  # or "explicit", "shard_map", "vmap_axis" (vmap stands in for the mesh)
    decay: str | None = "head"  # or "channel"
    delta_rule: bool = True
    documents: int = 0
    states: bool = True
    dtype: str = "float32"
    batch: int = 1
    heads: tuple[int, int] = (1, 2)
    sizes: tuple[int, int] = (8, 4)
    others: tuple[int, int] = (1, 1)  # the devices that shard the batch, and the heads
    implementation: str | None = None
    seed: int = 0

    def __str__(self):
        plain = Case(0)
        return "-".join(f"{k}={v}" for k, v in vars(self).items() if v != getattr(plain, k))


def arrays(case):
    """In natural order. Decays are mostly weak, so that a state outlives several shards, with a few
    of -50 and -inf. Beta lies from 0 to 2, and at both ends."""
    random = np.random.default_rng(case.seed)
    (key_heads, heads), (size, value_size) = case.heads, case.sizes
    rows = case.batch, case.tokens

    def unit(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    found = {name: unit(random.normal(size=(*rows, key_heads, size))) for name in ("query", "key")}
    found |= {name: random.normal(size=(*rows, heads, value_size)) for name in ("value", "d_out")}
    found = {name: x.astype(jnp.dtype(case.dtype)) for name, x in found.items()}
    if case.decay:
        shape = (*rows, heads, size)[: 3 + (case.decay == "channel")]
        log_decay = -random.exponential(1 / case.tokens, shape)
        strong = random.choice([-0.5, -3, -50, -np.inf], shape)
        chosen = random.random(shape) < 0.1
        chosen[:, :, 1:] = False  # The other heads remember.
        found["log_decay"] = np.where(chosen, strong, log_decay).astype("f")
    if case.delta_rule:
        beta = random.uniform(-0.2, 2.2, (*rows, heads)).clip(0, 2)
        found["beta"] = beta.astype("f")
    if case.documents:
        starts = np.zeros(rows, int)
        for row in starts:
            row[random.integers(0, case.tokens, case.documents - 1)] = 1
        starts[1:, case.tokens // case.shards % case.tokens] = 1  # at a shard's first token
        found["segment_ids"] = (starts.cumsum(1) % 2).astype("i")  # An id may come back.
    if case.states:
        for name in STATES[:2]:
            found[name] = random.normal(size=(case.batch, heads, size, value_size)).astype("f")
        found["d_state"] *= 0.1
    return found


@functools.cache
def _program(case):
    axes = dict(zip(("data", "tensor", "seq"), (*case.others, case.shards), strict=True))
    kinds = (AxisType.Explicit if case.how == "explicit" else AxisType.Auto,) * 3
    options = {"layout": case.layout, "implementation": case.implementation}
    mesh = None
    if case.how != "vmap_axis":
        devices = np.reshape(jax.devices()[: math.prod(axes.values())], [*axes.values()])
        mesh = Mesh(devices, tuple(axes), axis_types=kinds)
    if case.how == "auto":
        options |= {"batch_axis_name": "data", "head_axis_name": "tensor"}

    def spec(name, x):
        if name in STATES:
            return P("data", "tensor")
        seq = None if case.tokens % case.shards else "seq"
        heads = "tensor" if x.ndim > 2 and x.shape[2] % case.others[1] == 0 else None
        return P(*("data", seq, heads)[: x.ndim])

    def call(inputs):
        found = charm_jax.linear_attention(**inputs, return_state=case.states, **options)
        return dict(zip(("out", "state"), found if case.states else [found], strict=False))

    def mapped(inputs):
        if case.how == "shard_map":
            out = {"out": P("data", "seq", "tensor")} | (
                {"state": P("data", "tensor")} if case.states else {}
            )
            specs = {name: spec(name, x) for name, x in inputs.items()}
            return jax.shard_map(call, in_specs=(specs,), out_specs=out)(inputs)
        if case.how != "vmap_axis":
            return call(inputs)
        whole = {name: x for name, x in inputs.items() if name in STATES}
        split = {
            name: x.reshape(case.batch, case.shards, -1, *x.shape[2:])
            for name, x in inputs.items()
            if name not in STATES
        }
        found = jax.vmap(lambda x: call(x | whole), 1, 1, axis_name="seq")(split)
        return {
            name: x[:, 0] if name in STATES else x.reshape(inputs["value"].shape)
            for name, x in found.items()
        }

    @jax.jit
    def both(given):
        fixed = {name: x for name, x in given.items() if name == "segment_ids"}
        inputs = {n: x for n, x in given.items() if n not in fixed and not n.startswith("d_")}
        found, pull_back = jax.vjp(lambda x: mapped(x | fixed), inputs)
        return found | pull_back({name: given[f"d_{name}"] for name in found})[0]

    return mesh, spec, both


def run(case, given):
    """The results and gradients, in natural order."""
    mesh, spec, both = _program(case)
    layout = case.layout if case.tokens > 1 else "contiguous"
    order = charm_jax.positions(case.tokens, layout, case.shards)
    given = {name: x if name in STATES else x[:, order] for name, x in given.items()}
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        if mesh:
            given = {
                n: jax.device_put(x, NamedSharding(mesh, spec(n, x))) for n, x in given.items()
            }
        found = jax.tree.map(np.asarray, both(given))
    return {name: x if name in STATES else x[:, order.argsort()] for name, x in found.items()}


def errors(case, given=None):
    given = arrays(case) if given is None else given
    found, expected = run(case, given), reference.linear_attention(**given)
    assert found["out"].dtype == case.dtype and set(found) | {"state"} == set(expected)
    return {name: reference.error(x, expected[name]) for name, x in found.items()}


def check(case, given=None):
    found = errors(case, given)
    assert all(error < TOLERANCE[case.dtype] for error in found.values()), found


def with_repeated_token(case, beta, same_values):
    """Every token has the same key. With beta near 2, each one reflects the state."""
    given = arrays(case)
    for name in ("key", "value")[: 1 + same_values]:
        given[name][:] = given[name][:, :1]
    # Rounding may have left the key's norm over 1, and then the recurrence itself would diverge.
    squares = (given["key"].astype("f") ** 2).sum(3).repeat(case.heads[1] // case.heads[0], 2)
    given["beta"][:] = np.asarray(beta, "f") / squares
    given["log_decay"][:] = 0
    if case.documents:
        given["segment_ids"][:] = 0
    return given


def check_repeated_token(case, beta, same_values):
    """Near a beta of 2 the recurrence forgets no rounding, so those of all the chunks add up."""
    given = with_repeated_token(case, beta, same_values)
    found, expected = run(case, given), reference.linear_attention(**given)
    error = {name: reference.error(x, expected[name]) for name, x in found.items()}
    if same_values:  # Beta's gradient then all but vanishes, so its usual size is the scale.
        usual = reference.linear_attention(**with_repeated_token(case, beta, False))["beta"]
        error["beta"] = np.abs(found["beta"] - expected["beta"]).max() / np.abs(usual).max()
    assert all(x < TOLERANCE[case.dtype] * (5 if beta > 1 else 1) for x in error.values()), error


def check_that_nan_stays_in_its_document(case, names, bad=np.nan):
    """Spoils the middle one of three documents, which spans the shards, in each array in turn."""
    clean = arrays(case)
    edges = case.tokens // 5, case.tokens * 4 // 5
    ids = clean["segment_ids"][:] = np.digitize(np.arange(case.tokens), edges)
    expected, token = reference.linear_attention(**clean), edges[0] + 2
    for name in names:
        given = clean | {name: clean[name].copy()}
        given[name][:, token] = bad
        found = run(case, given)
        for result, x in found.items():
            part = ... if result in STATES else (slice(None), ids != 1)
            error = reference.error(x[part], expected[result][part])
            assert error < TOLERANCE[case.dtype], (name, result, error)
        # It is not hidden either.
        spoiled = np.isnan(found["out"].astype("f")).all((0, 2, 3))
        last = {"d_out": token, "query": token + 1}.get(name, edges[1])
        assert np.flatnonzero(spoiled).tolist() == list(range(token, last)), name
        assert np.isnan(found["value"][:, edges[0] : token + 1].astype("f")).all(), name
