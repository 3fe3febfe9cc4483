"""Carries out ``charm-jax train``: checks, compiles, resumes, trains and sums up."""

import contextlib
import dataclasses
import signal
from pathlib import Path

import jax
from charm_models.data import batches
from charm_models.data.summary import sample
from charm_models.hf import hub
from charm_models.hf.export import save_pretrained
from charm_models.model.config import PRESETS
from charm_models.model.gpt import make_gpt
from charm_models.parallel import processes
from charm_models.training import checkpoints, pretrained, step
from charm_models.training.checkpoint_writer import SaveFailed, Writer
from charm_models.training.loop import Metrics, NotFinite, train
from jax.sharding import Mesh

from charm_cli._base.errors import UsageError, usage_errors
from charm_cli._base.output import Row
from charm_cli.runtime import devices, models
from charm_cli.train import data, figures, outputs, report
from charm_cli.train.options import KEEP, TrainOptions
from charm_cli.train.program import Program, compile_to_fit, trace
from charm_cli.train.setup import Setup, check_processes_agree, check_same_run, export, set_up


def run(options: TrainOptions, mesh: Mesh) -> int:
    """Returns the exit status."""
    processes.barrier()  # Opens the connections now, while the processes are in step.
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
        program = trace(setup)
    data.describe(setup.loop)
    figures.describe_run(options, setup)
    if options.dry_run:
        text = sample(setup.loop.corpus, setup.record.tokenizer)
        report.say(f"a document, with «the tokens that count» marked:\n{text}")
        program, compiled = compile_to_fit(options, program)
        chip = devices.chip(setup.parallel.mesh)
        modelled = chip.is_gpu or options.topology is not None  # The default rates are a GPU's.
        facts = figures.description(program.setup) | data.facts(setup.loop.corpus)
        facts |= figures.attention(program, modelled) | ({"sample": text} if options.json else {})
        figures.show(facts | figures.memory(compiled, mesh), options.json)
        if options.topology is not None and not chip.is_gpu:
            report.say(f"memory and kernel are the {chip.kind}'s; to size GPUs, add --gpu h100")
        return 0
    report.say(figures.headline(setup))
    if not batches.has_grain():
        report.warn("grain is not installed, so this seed shuffles the data in another order")
    with models.loading(report.warn):
        record, state = _resume(options, setup) if saved else _begin(options, setup)
    summary: Row = {"step": record.step}
    if record.step < setup.loop.steps:
        state, summary, status = _train(options, program, record, state)
        if status:
            return status
    else:
        flag = "--steps" if options.epochs is None else "--epochs"
        report.say(f"step {record.step} is done already; give a larger {flag} to go on")
    if options.export:
        with models.loading(report.warn):
            base = pretrained.base_name(record, folder)

        def save(target: Path) -> None:
            how = dataclasses.replace(export(options, target), base_model=base)
            save_pretrained(state.model, tokenizer=record.tokenizer, **vars(how))

        outputs.export(save, options.export, folder is not None)
    meter = setup.parallel.switch and setup.parallel.switch.meter
    figures.show(summary, options.json, figures.all_counters(meter.read()) if meter else None)
    return 0


def _begin(options: TrainOptions, setup: Setup) -> tuple[checkpoints.Record, step.State[jax.Array]]:
    config, parallel = setup.record.config, setup.parallel
    if options.model in PRESETS:
        model = make_gpt(config, parallel, seed=options.seed)
    else:
        arrays = pretrained.load_weights(options.model, config, parallel, report.warn, options.base)
        model = make_gpt(config, parallel, arrays, options.seed if config.lora_rank else None)
    return setup.record, step.initial_state(model)


def _resume(
    options: TrainOptions, setup: Setup
) -> tuple[checkpoints.Record, step.State[jax.Array]]:
    assert options.folder is not None
    base = setup.record.base.source if setup.record.base else None
    saved, trees = checkpoints.restore(options.folder, setup.parallel, report.warn, base=base)
    check_same_run(options.folder, saved, setup)
    report.say(f"resuming from step {saved.step} in {options.folder}")
    record = dataclasses.replace(setup.record, step=saved.step, position=saved.position)
    return record, step.restored_state(record.config, setup.parallel, saved.step, trees)


def _train(
    options: TrainOptions,
    program: Program,
    record: checkpoints.Record,
    state: step.State[jax.Array],
) -> tuple[step.State[jax.Array], Row, int]:
    program, compiled = compile_to_fit(options, program)
    folder, setup = options.folder, program.setup
    # A model carries its options, and the remat policy may just have changed.
    state = jax.tree.unflatten(jax.tree.structure(program.state), jax.tree.leaves(state))
    summary: Row = {}
    with usage_errors():
        writer = Writer(folder, options.keep or KEEP, record.step) if folder else None
    processes.barrier()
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
        except SaveFailed as error:
            raise UsageError(f"{error}; {_saved(writer)}") from error
    if stop:
        name = signal.Signals(stop).name
        report.say(f"stopped by {name} after step {summary['step']}; {_saved(writer)}")
    return state, summary, stop and 128 + stop


def _saved(writer: Writer | None) -> str:
    if writer is None or not writer.saved_step:
        return "no checkpoint was saved"
    return f"the checkpoint of step {writer.saved_step} is saved"
