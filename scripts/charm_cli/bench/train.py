"""``charm-jax bench train``: whole training steps of the GPT, by schedule and tensor mode."""

import itertools
from collections.abc import Sequence

import jax
from charm_models import build_step, preset
from charm_models.parallel.batch import Batch
from charm_models.parallel.parallelism import ParallelKeywords
from charm_models.training.step import State
from jax import Array
from jax.sharding import Mesh
from jax.stages import Compiled

from cais_jax.matmuls.modes.table import Mode
from charm_cli._base.errors import usage_errors
from charm_cli.bench.peaks import peak_tflops
from charm_cli.bench.report import Report
from charm_cli.runtime import devices, limits, timing, topologies
from charm_cli.runtime.timing import Contender, WrongResult
from charm_jax import schedules


def run(
    report: Report,
    mesh: Mesh,
    model: str,
    sizes: Sequence[list[int]],
    names: Sequence[str],
    modes: Sequence[Mode],
    topology_flag: str | None,
    dtype: str | None,
    peak: float | None,
) -> None:
    with usage_errors():
        preset(model)
        for name in names:
            schedules.parse(name)
    for batch, length in itertools.product(*sizes):
        limits.check_training(preset(model, length), batch, length, mesh)
    dtype = dtype or devices.usual_dtype(mesh)
    kind = devices.chip(mesh).kind
    if (peak := peak or peak_tflops(kind, dtype)) is None:
        report.note(f"For MFU, give --peak-tflops: the peak of {kind} in {dtype} is not known.")
    else:
        report.note(f"MFU is of {peak:g} TFLOP/s a device, and counts nothing that is recomputed.")
    topology = topologies.of_mesh(topology_flag, mesh)
    for batch, length in itertools.product(*sizes):
        config, contenders = preset(model, length), []
        states: list[State[Array]] = []  # A step consumes its state, and all contenders share one.
        for name, mode in itertools.product(names, modes):
            options: ParallelKeywords = {
                "dtype": dtype,
                "schedule": name,
                "tensor_mode": mode,
                "topology": topology,
            }
            states.clear()
            with usage_errors():
                step, state, tokens = build_step(
                    config, mesh, batch=batch, length=length, **options
                )
                compiled, stats = timing.compile_timed(step, state, tokens)
            states.append(state)
            contender = _contender(f"{name}, {mode}", compiled, states, tokens, stats)
            contender.flops = batch * length * config.flops_per_token(length)
            contender.peak_rate = peak and 1e12 * peak * mesh.size
            contenders.append(contender)
            _check(contender, contenders[0], 1e-3 if dtype == "float32" else 3e-2)
        report.benchmark(f"{model}, {batch} x {length}", contenders)


def _contender(
    name: str,
    step: Compiled,
    states: list[State[Array]],
    tokens: Batch[Array],
    stats: dict[str, float],
) -> Contender:
    # The model in a state carries its options, so each step puts the shared arrays in its own.
    structure = jax.tree.structure(states[-1])

    def run() -> tuple[State[Array], dict[str, Array]]:
        state, metrics = step(jax.tree.unflatten(structure, jax.tree.leaves(states.pop())), tokens)
        states.append(state)
        return state, metrics

    metrics = run()[1]
    first = {name: float(metrics[name]) for name in ("loss", "gradient_norm")}
    return Contender(name, "step", run, stats | first)


def _check(contender: Contender, baseline: Contender, tolerance: float) -> None:
    """From the same weights and tokens, every contender must take the same first step."""
    for name in ("loss", "gradient_norm"):
        found, expected = contender.stats[name], baseline.stats[name]
        if not abs(found - expected) <= tolerance * expected:
            raise WrongResult(
                f"{name} is {found} under {contender.name}, {expected} under {baseline.name}"
            )
