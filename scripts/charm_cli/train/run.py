"""Carries out ``charm-jax train``: checks, compiles, resumes, trains and sums up."""

import collections
import contextlib
import dataclasses
import signal
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from charm_models.data import batches
from charm_models.data.summary import sample
from charm_models.hf import hub
from charm_models.hf.export import save_pretrained
from charm_models.model import processes, weights
from charm_models.model.batch import abstract_batch
from charm_models.model.config import PRESETS
from charm_models.model.families.family import each_layer
from charm_models.model.gpt import GPT
from charm_models.training import checkpoints, pretrained, step
from charm_models.training.loop import Metrics, NotFinite, train
from jax.sharding import Mesh
from jax.stages import Compiled, Traced, Wrapped

import charm_jax
from cais_jax import Counters
from charm_cli._base.mistakes import Mistake, mistakes
from charm_cli._base.output import Cell, Row, print_json, print_table
from charm_cli.runtime import devices, models
from charm_cli.train import data, outputs, report
from charm_cli.train.options import KEEP, TrainOptions
from charm_cli.train.setup import Setup, check_processes_agree, check_same_run, export, set_up
from charm_jax.cluster.chips import JAX_MEMORY_SHARE, Chip


class Program(NamedTuple):
    """The jitted step, and its arguments' shapes."""

    jitted: Wrapped
    state: step.State[jax.ShapeDtypeStruct]
    batch: batches.Shapes


def run(options: TrainOptions, mesh: Mesh) -> int:
    """Returns the exit status."""
    processes.wait_for_all()  # Opens the connections now, while the processes are in step.
    with outputs.claimed(options):
        return _run(options, mesh)


def _run(options: TrainOptions, mesh: Mesh) -> int:
    with models.loading(report.warn):
        source = str(hub.at_revision(options.model, options.revision))
        options = dataclasses.replace(options, model=source, revision=None)
        folder = options.folder
        saved = checkpoints.newest_record(folder) if folder and checkpoints.steps(folder) else None
        setup = set_up(options, mesh, saved)
        check_processes_agree(options, setup)
        if folder and saved:
            for change in check_same_run(folder, saved, setup):
                report.warn(change)
        program = _program(setup)
        traced = program.jitted.trace(
            program.state, program.batch
        )  # The libraries check their options here.
    data.describe(setup.loop)
    _describe_run(options, setup)
    if options.dry_run:
        text = sample(setup.loop.corpus, setup.record.tokenizer)
        report.say(f"a document, with «the tokens that count» marked:\n{text}")
        chip = devices.chip(setup.parallel.mesh)
        modelled = chip.is_gpu or options.topology is not None  # The default rates are a GPU's.
        facts = _description(setup) | data.facts(setup.loop.corpus)
        facts |= _attention(setup, program, modelled) | ({"sample": text} if options.json else {})
        _print(facts | _memory(traced.lower().compile(), chip), options.json)
        if options.topology is not None and not chip.is_gpu:
            report.say(f"memory and kernel are the {chip.kind}'s; to size GPUs, add --gpu h100")
        return 0
    report.say(_headline(setup))
    if not batches.has_grain():
        report.warn("grain is not installed, so this seed shuffles the data in another order")
    with models.loading(report.warn):
        record, state = _resume(options, setup) if saved else _begin(options, setup)
    summary: Row = {"step": record.step}
    if record.step < setup.loop.steps:
        state, summary, status = _train(options, setup, traced, record, state)
        if status:
            return status
    else:
        flag = "--steps" if options.epochs is None else "--epochs"
        report.say(f"step {record.step} is done already; give a larger {flag} to go on")
    if options.export:
        model = GPT(record.config, mesh=setup.parallel.mesh, arrays=state.weights)
        with models.loading(report.warn):
            base = pretrained.base_name(record, folder)

        def save(target: Path) -> None:
            how = dataclasses.replace(export(options, target), base_model=base)
            save_pretrained(model, tokenizer=record.tokenizer, **vars(how))

        outputs.export(save, options.export, folder is not None)
    meter = setup.parallel.switch and setup.parallel.switch.meter
    _print(summary, options.json, _all_counters(meter.read()) if meter else None)
    return 0


def _describe_run(options: TrainOptions, setup: Setup) -> None:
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


def _program(setup: Setup) -> Program:
    config, parallel, loop = setup.record.config, setup.parallel, setup.loop
    batch = abstract_batch(parallel, loop.batch, loop.length, loop.corpus.packed)
    jitted = step.make_step(config, parallel, setup.optimizer, loop.accumulate)
    return Program(jitted, step.abstract_state(config, parallel), batch)


def _begin(options: TrainOptions, setup: Setup) -> tuple[checkpoints.Record, step.State[jax.Array]]:
    config, parallel = setup.record.config, setup.parallel
    if options.model in PRESETS:
        start = weights.initialize(config, parallel, options.seed)
    else:
        start = pretrained.load_weights(options.model, config, parallel, report.warn, options.base)
        if config.lora_rank:
            start = weights.model(config, parallel, start, options.seed).arrays()
    return setup.record, step.initial_state(config, parallel, start)


def _resume(
    options: TrainOptions, setup: Setup
) -> tuple[checkpoints.Record, step.State[jax.Array]]:
    assert options.folder is not None
    base = setup.record.base.source if setup.record.base else None
    saved, trees = checkpoints.restore(options.folder, setup.parallel, report.warn, base=base)
    check_same_run(options.folder, saved, setup)
    report.say(f"resuming from step {saved.step} in {options.folder}")
    count = jax.device_put(np.int32(saved.step), setup.parallel.sharding(jax.P()))
    record = dataclasses.replace(setup.record, step=saved.step, position=saved.position)
    return record, step.State(count, **trees)


def _train(
    options: TrainOptions,
    setup: Setup,
    traced: Traced,
    record: checkpoints.Record,
    state: step.State[jax.Array],
) -> tuple[step.State[jax.Array], Row, int]:
    folder, compiled = options.folder, traced.lower().compile()
    summary: Row = {}
    with mistakes():
        writer = checkpoints.Writer(folder, options.keep or KEEP, record.step) if folder else None
    processes.wait_for_all()
    with contextlib.ExitStack() as stack:
        write = stack.enter_context(report.metrics_writer(options.metrics, record.step))
        plot = stack.enter_context(report.tensorboard_writer(options.tensorboard))
        show = stack.enter_context(report.progress_bar(record.step, setup.loop.steps))

        def on_step(metrics: Metrics) -> None:
            write(metrics)
            plot(metrics)
            show(metrics)
            summary.update(metrics)

        try:
            state, stop = train(
                compiled, state, record, setup.parallel, setup.loop, writer, on_step
            )
        except NotFinite as error:
            stack.close()
            report.say(f"error: {error}; {_saved(writer)}. Try a lower --learning-rate.")
            return state, summary, 1
        except checkpoints.SaveFailed as error:
            raise Mistake(f"{error}; {_saved(writer)}") from error
    if stop:
        name = signal.Signals(stop).name
        report.say(f"stopped by {name} after step {summary['step']}; {_saved(writer)}")
    return state, summary, stop and 128 + stop


def _saved(writer: checkpoints.Writer | None) -> str:
    if writer is None or not writer.saved_step:
        return "no checkpoint was saved"
    return f"the checkpoint of step {writer.saved_step} is saved"


def _description(setup: Setup) -> Row:
    config, parallel, loop = setup.record.config, setup.parallel, setup.loop
    assert parallel.topology is not None
    return {
        "parameters": weights.count(config),
        **({"lora_parameters": weights.count(config, True)} if config.lora_rank else {}),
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
        "corpus_tokens": loop.corpus.tally.tokens,
        "length": loop.length,
        "steps": loop.steps,
        "epochs": setup.epochs,
        "tokens_per_step": loop.batch * loop.length,
    }


def _headline(setup: Setup) -> str:
    facts = _description(setup)
    return (
        "{parameters:,} parameters on {devices} {platform} device(s) in {groups} group(s) ({mesh}),"
        " {layout} order, schedule {schedule}, {dtype}"
    ).format(**facts)


def _attention(setup: Setup, program: Program, modelled: bool) -> Row:
    calls = charm_jax.explain(*program)
    seconds = setup.attention.seconds * sum(call.repeats for call in calls)
    if len(calls) > 1:  # A layer takes one of these branches, by its window.
        windows = each_layer(setup.record.config.windows, setup.record.config.layers)
        shares = (count / len(windows) for count in collections.Counter(windows).values())
        seconds = sum(
            share * call.repeats * (call.forward_seconds + call.backward_seconds)
            for share, call in zip(shares, calls, strict=True)
        )
    return {
        "kernel": calls[0].kernel,
        "kernel_reason": calls[0].reason,
        "modelled_attention_ms_per_step": 1e3 * seconds if modelled else None,
    }


def _memory(compiled: Compiled, chip: Chip) -> Row:
    """By the compiler's own account."""
    use = compiled.memory_analysis()
    assert use is not None
    state = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    total = state + use.temp_size_in_bytes
    facts: Row = {
        "state_bytes_per_device": state,
        "temporary_bytes_per_device": use.temp_size_in_bytes,
        "memory_bytes_per_device": total,
    }
    if chip.memory is None:
        return facts
    usable = int(JAX_MEMORY_SHARE * chip.memory)
    return facts | {
        "gpu": chip.kind,
        "gpu_bytes_per_device": chip.memory,
        "usable_bytes_per_device": usable,
        "fits": total <= usable,
    }


def _all_counters(counters: Counters) -> dict[str, int]:
    """Each process has counted its own devices' ports."""
    columns = {name: processes.gather(value) for name, value in vars(counters).items()}
    each = [Counters(*values) for values in zip(*columns.values(), strict=True)]
    return dataclasses.asdict(sum(each[1:], each[0]))


def _print(facts: Row, as_json: bool, counters: dict[str, int] | None = None) -> None:
    if not report.is_speaker():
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
