"""The step of ``charm-jax train`` as a program: traced, then compiled so that it fits."""

import itertools
from typing import NamedTuple

import jax
from charm_models.data import batches
from charm_models.parallel import remat
from charm_models.parallel.batch import abstract_batch
from charm_models.parallel.capacity import Memory, capacity
from charm_models.training import step
from jax.stages import Compiled, Traced, Wrapped

from charm_cli._base.errors import UsageError
from charm_cli.train import report
from charm_cli.train.options import TrainOptions
from charm_cli.train.setup import Setup, under_policy


class Program(NamedTuple):
    """The jitted step, its arguments' shapes, and its trace."""

    setup: Setup
    jitted: Wrapped
    state: step.State[jax.ShapeDtypeStruct]
    batch: batches.Shapes
    traced: Traced


def trace(setup: Setup) -> Program:
    """The libraries check their options here."""
    config, parallel, loop = setup.record.config, setup.parallel, setup.loop
    batch = abstract_batch(parallel, loop.batch, loop.length, loop.corpus.packed)
    jitted = step.make_step(config, parallel, setup.optimizer, loop.accumulate)
    state = step.abstract_state(config, parallel)
    return Program(setup, jitted, state, batch, jitted.trace(state, batch))


def compile_to_fit(options: TrainOptions, program: Program) -> tuple[Program, Compiled]:
    """Compiles the step. Its remat policy was chosen from an estimate, so where the compiler needs
    more than there is, the next leaner policy takes its place."""
    compiled, setup = program.traced.lower().compile(), program.setup
    available = capacity(setup.parallel.mesh)
    if available is None or (used := compiled_memory(compiled)).fits(available):
        return program, compiled
    found = (
        f"under the remat policy {setup.parallel.remat} the step takes {used.device / 1e9:,.1f} GB"
        f" of each device, and JAX may use {available.device / 1e9:,.1f} GB"
    )
    names = [policy.name for policy in remat.FASTEST_FIRST]
    if options.remat_option == "auto" and setup.parallel.remat != names[-1]:
        leaner = next(b for a, b in itertools.pairwise(names) if a == setup.parallel.remat)
        report.say(f"{found}; trying {leaner}")
        return compile_to_fit(options, trace(under_policy(options, setup, leaner)))
    if not options.dry_run:  # A dry run says how much it would need.
        raise UsageError(f"{found}; use a shorter --length, more devices or a leaner policy")
    return program, compiled


def compiled_memory(compiled: Compiled) -> Memory:
    """A step's bytes for each device, as the compiler reports them."""
    use = compiled.memory_analysis()
    assert use is not None
    state = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return Memory(state + use.temp_size_in_bytes, use.host_temp_size_in_bytes)
