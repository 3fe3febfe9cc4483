"""The figures that ``charm-jax train`` gives at the start, in a dry run and at the end."""

import collections
import dataclasses

from charm_models.model.config import PRESETS
from charm_models.model.families.family import each_layer
from charm_models.model.weights import inventory
from charm_models.parallel import processes
from charm_models.parallel.capacity import capacity
from charm_models.parallel.remat import pinned_policy
from jax.sharding import Mesh
from jax.stages import Compiled

import charm_jax
from cais_jax import Counters
from charm_cli._base.output import Cell, Row, print_json, print_table
from charm_cli.runtime import devices
from charm_cli.train import report
from charm_cli.train.options import TrainOptions
from charm_cli.train.program import Program, compiled_memory
from charm_cli.train.setup import Setup
from charm_jax.inspection.attention_record import Record


def describe_run(options: TrainOptions, setup: Setup) -> None:
    loop, record, decay = setup.loop, setup.record, setup.optimizer.decay_steps
    report.say(
        f"{loop.steps:,} step(s) of {loop.batch:,} x {loop.length:,} tokens:"
        f" {setup.epochs:,.{2 if setup.epochs >= 0.1 else 5}f} epoch(s), or passes over the data"
    )
    if decay < loop.steps and options.decay_steps is None:
        report.say(
            f"the learning rate keeps its curve, and stays at a tenth from step {decay:,};"
            " to stretch the curve, give --decay-steps"
        )
    if tokens := record.config.lora_tokens:
        texts = [record.tokenizer.decode([token], False) for token in tokens]
        report.say(
            f"LoRA also trains the embeddings of {' '.join(texts[:8])}" + " ..." * (len(texts) > 8)
        )
    if options.model not in PRESETS and not (options.folder or options.export or options.dry_run):
        report.warn("this run saves nothing; to keep the model, give --checkpoint-dir or --export")


def description(setup: Setup) -> Row:
    config, parallel, loop = setup.record.config, setup.parallel, setup.loop
    assert parallel.topology is not None
    return {
        "parameters": inventory.count_parameters(config),
        **(
            {"lora_parameters": inventory.count_parameters(config, True)}
            if config.lora_rank
            else {}
        ),
        **({"frozen_dtype": config.frozen_dtype} if config.lora_rank else {}),
        "devices": parallel.mesh.size,
        "platform": parallel.mesh.devices.flat[0].platform,
        "mesh": ",".join(f"{axis}={size}" for axis, size in parallel.mesh.shape.items()),
        "groups": parallel.size("seq") // parallel.topology.group_size,
        "layout": parallel.layout,
        "window": parallel.packed_window,
        "schedule": str(parallel.schedule),
        "tensor_mode": parallel.tensor_mode if parallel.size("tensor") > 1 else None,
        "dtype": str(parallel.dtype),
        "remat_policy": parallel.remat,
        "corpus_tokens": loop.corpus.stats.tokens,
        "length": loop.length,
        "steps": loop.steps,
        "epochs": setup.epochs,
        "tokens_per_step": loop.batch * loop.length,
    }


def headline(setup: Setup) -> str:
    facts = description(setup)
    return (
        "{parameters:,} parameters on {devices} {platform} device(s) in {groups} group(s) ({mesh}),"
        " {layout} order, schedule {schedule}, {dtype}, remat policy {remat_policy}"
    ).format(**facts)


def attention(program: Program, modelled: bool) -> Row:
    """The kernels of the step's attention layers, and the softmax ones' modelled time."""
    setup, records = program.setup, charm_jax.explain(program.jitted, program.state, program.batch)
    calls = [each for each in records if isinstance(each, Record)]
    facts: Row = {}
    if linear := next((each for each in records if not isinstance(each, Record)), None):
        facts = {"linear_kernel": linear.kernel, "linear_kernel_reason": linear.reason}
    if not calls:
        return facts
    layers = len(setup.record.config.layers_of("attention"))
    policy = pinned_policy(setup.parallel.remat)
    forwards = 2 if policy and policy.recomputes_attention else 1

    def seconds_of(call: charm_jax.Estimate | Record) -> float:
        return forwards * call.forward_seconds + call.backward_seconds

    seconds = seconds_of(setup.attention) * sum(call.repeats for call in calls)
    if len(calls) == 1 and calls[0].kernel == "xla" and not devices.on_cpu(setup.parallel.mesh):
        seconds = calls[0].repeats * seconds_of(calls[0])  # The planner assumes a flash kernel.
    elif len(calls) > 1:  # A layer takes one of these branches, by its window.
        windows = each_layer(setup.record.config.windows, layers)
        shares = (count / len(windows) for count in collections.Counter(windows).values())
        seconds = sum(
            share * call.repeats * seconds_of(call)
            for share, call in zip(shares, calls, strict=True)
        )
    return facts | {
        "kernel": calls[0].kernel,
        "kernel_reason": calls[0].reason,
        "modelled_attention_ms_per_step": 1e3 * seconds if modelled else None,
    }


def memory(compiled: Compiled, mesh: Mesh) -> Row:
    """A step's memory per device, as the compiler reports it."""
    use, used = compiled.memory_analysis(), compiled_memory(compiled)
    assert use is not None
    facts: Row = {
        "state_bytes_per_device": used.device - use.temp_size_in_bytes,
        "temporary_bytes_per_device": use.temp_size_in_bytes,
        "memory_bytes_per_device": used.device,
        "host_bytes_per_device": used.host,
    }
    chip, available = devices.chip(mesh), capacity(mesh)
    if available is None:
        return facts
    return facts | {
        "gpu": chip.kind,
        "gpu_bytes_per_device": chip.memory,
        "usable_bytes_per_device": available.device,
        "usable_host_bytes_per_device": available.host,
        "fits": used.fits(available),
    }


def all_counters(counters: Counters) -> dict[str, int]:
    """The switch's counters, summed over the processes."""
    columns = {name: processes.all_gather(value) for name, value in vars(counters).items()}
    each = [Counters(*values) for values in zip(*columns.values(), strict=True)]
    return dataclasses.asdict(sum(each[1:], each[0]))


def show(facts: Row, as_json: bool, counters: dict[str, int] | None = None) -> None:
    if not report.is_main_process():
        return
    if as_json:
        print_json({**facts, "switch": counters} if counters else facts)
        return
    print_table([_row("figure", *item) for item in facts.items() if item[1] is not None])
    if counters:
        print_table([_row("counter", *item) for item in counters.items()], "The emulated switch")


def _row(heading: str, name: str, value: Cell) -> Row:
    if name.endswith("_bytes_per_device") and isinstance(value, int):
        name, value = name.replace("_bytes", ""), f"{value / 2**20:,.1f} MiB"
    elif isinstance(value, bool):
        value = "yes" if value else "no"
    elif isinstance(value, int | float):
        value = f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.5g}"
    return {heading: name.replace("_per_second", "/s").replace("_", " "), "value": value}
