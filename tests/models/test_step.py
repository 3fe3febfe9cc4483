import collections
import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from charm_models import build_step
from charm_models.data import batches
from charm_models.model.gpt import make_gpt
from charm_models.model.loss import loss_and_gradients
from charm_models.model.weights import stored_names
from charm_models.parallel.batch import abstract_batch
from charm_models.parallel.parallelism import Parallelism
from charm_models.training import step
from jax.extend import core
from models.plain_gpt import GPT2, LLAMA, assert_close, mesh, random_tokens, random_weights

import cais_jax
from models import plain_gpt

TOKENS = random_tokens(4, 17)
OPTIMIZER = step.AdamW(learning_rate=0.01, warmup_steps=3, decay_steps=20, clip=0.5)


def on_devices(parallel, starts=None):
    shapes = abstract_batch(parallel, 4, 16, packed=starts is not None)
    starts = np.zeros(TOKENS.shape, bool) if starts is None else starts
    length = shapes.tokens.shape[1]
    rows = {row: batches.example(TOKENS[row], starts[row], length) for row in range(4)}
    return batches.to_devices(rows, shapes, parallel)


def curve(parallel):
    model = make_gpt(LLAMA, parallel, random_weights(LLAMA))
    state, batch = step.initial_state(model), on_devices(parallel)
    run, values = step.make_step(LLAMA, parallel, OPTIMIZER), []
    for _ in range(20):
        state, metrics = run(state, batch)
        values.append(float(metrics["loss"]))
    return values


@functools.cache
def plain_curve():
    rates = [0.01 * n / 3 for n in (1, 2, 3)]
    rates += [0.001 + 0.0045 * (1 + np.cos(np.pi * n / 17)) for n in range(1, 18)]
    w = random_weights(LLAMA)
    decayed = {name: not name.endswith("scale") for name in w}
    adamw = optax.adamw(
        lambda n: jax.numpy.array(rates)[n], 0.9, 0.95, weight_decay=0.1, mask=decayed
    )
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), adamw)

    @jax.jit
    def run(w, moments):
        value, gradients = jax.value_and_grad(lambda w: plain_gpt.losses(LLAMA, w, TOKENS).mean())(
            w
        )
        updates, moments = optimizer.update(gradients, moments, w)
        return optax.apply_updates(w, updates), moments, value

    moments, values = optimizer.init(w), []
    for _ in range(20):
        w, moments, value = run(w, moments)
        values.append(float(value))
    assert values[-1] < values[0] / 2
    return values


@pytest.mark.parametrize("mode", ["overlap", pytest.param("switch", marks=pytest.mark.slow)])
def test_twenty_steps_follow_a_plain_model_on_one_device(mode):
    """`test_gradients` has the barrier mode."""
    switch = cais_jax.Switch(meter=cais_jax.Meter()) if mode == "switch" else None
    parallel = Parallelism(mesh(seq=2, tensor=2), tensor_mode=mode, switch=switch)
    np.testing.assert_allclose(curve(parallel), plain_curve(), atol=1e-4)
    assert switch is None or switch.meter.read().requests > 0


def test_packed_documents_with_accumulation_give_the_gradient_of_each_alone():
    parallel, w = Parallelism(mesh(data=2, seq=2)), random_weights(GPT2)
    starts = np.zeros(TOKENS.shape, bool)
    starts[:3, 6] = True  # The parts of the batch then have unequal numbers of targets.

    run = jax.jit(functools.partial(loss_and_gradients, accumulate=2))
    value, gradients = run(make_gpt(GPT2, parallel, w), on_devices(parallel, starts))
    documents = *TOKENS[:3, :6], *TOKENS[:3, 6:], TOKENS[3]
    wanted = plain_gpt.mean_loss_and_gradients(GPT2, w, *plain_gpt.each_alone(documents, 17))
    assert_close(value, wanted[0])
    assert_close(stored_names.arrays(gradients), wanted[1])


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def traced(config, grid, **options):
    run, state, batch = build_step(config, grid, batch=1, length=56, abstract=True, **options)
    return list(equations(run.trace(state, batch).jaxpr.jaxpr))


def test_each_remat_policy_repeats_only_what_it_says():
    def counts(remat):
        found = traced(LLAMA, mesh(seq=2, tensor=2), remat=remat, tensor_mode="barrier")
        names = collections.Counter(equation.primitive.name for equation in found)
        return names["dot_general"], names["ppermute"], names["device_put"]

    matmuls, exchanges, copies = counts(False)
    assert exchanges > copies == 0
    assert counts("save_matmuls") == (matmuls, exchanges, 0)
    # All of a layer's seven but the last, whose result no gradient needs.
    assert counts(True) == (matmuls + 6, exchanges, 0)
    *repeated, copies = counts("offload")
    assert repeated == [matmuls + 6, exchanges] and copies > 0


@pytest.mark.parametrize("partial_dtype", [None, "float32"])
def test_partial_sums_travel_in_the_compute_dtype_unless_told(partial_dtype):
    options = {"dtype": "bfloat16", "tensor_mode": "auto", "partial_dtype": partial_dtype}
    found = traced(LLAMA, mesh(tensor=2), **options)
    terms = [e.invars[0].aval for e in found if e.primitive.name == "reduce_scatter"]
    assert {x.dtype.name for x in terms if x.shape[:2] == (1, 56)} == {partial_dtype or "bfloat16"}


def test_no_device_ever_holds_the_whole_sequence():
    found = traced(dataclasses.replace(GPT2, max_length=60), mesh(seq=2, tensor=2))
    (local,) = (e.params["jaxpr"] for e in found if e.primitive.name == "shard_map")
    shapes = {getattr(v.aval, "shape", ()) for e in equations(local) for v in e.outvars}
    assert (1, 14, 24) in shapes
    assert not [shape for shape in shapes if 56 in shape]


def test_build_step_gives_a_step_that_learns():
    run, state, batch = build_step(LLAMA, mesh(seq=1), batch=2, length=9, packed=True)
    state, first = run(state, batch)
    state, second = run(state, batch)
    assert state.step == 2
    assert second["loss"] < first["loss"] == pytest.approx(np.log(37), abs=0.1)
