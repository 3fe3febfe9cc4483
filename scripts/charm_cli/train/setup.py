"""Turns the options of ``charm-jax train`` into a model, data and a mesh, checking all of them."""

import dataclasses
import datetime
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from charm_models.data import batches, token_file
from charm_models.data.corpus import Corpus
from charm_models.hf.export import Export, check_export
from charm_models.model.config import PRESETS, ModelConfig
from charm_models.model.layers import tiling
from charm_models.parallel import processes
from charm_models.parallel.batch import check_batch
from charm_models.parallel.parallelism import Parallelism
from charm_models.parallel.remat import PolicyName, pinned_policy
from charm_models.training import checkpoints, step
from charm_models.training.layout_choice import choose_layout
from charm_models.training.loop import LoopConfig
from jax.sharding import Mesh

import cais_jax
from cais_jax.matmuls.modes.table import MODES
from charm_cli._base.errors import UsageError
from charm_cli._base.flags import choice, flag_name
from charm_cli.runtime import devices, limits, models, topologies
from charm_cli.train import data, model
from charm_cli.train.options import (
    CHECKPOINT_EVERY,
    EVAL_BATCHES,
    LENGTH,
    STEPS,
    WARMUP_STEPS,
    TrainOptions,
)
from charm_jax import Estimate
from charm_jax.layouts import LAYOUTS, Layout

# What a resumed run must share with the saved one, or its data position means nothing.
IDENTITY = ("length", "seed", "data")
# What a resumed run keeps, unless a flag changes it.
LR_SCHEDULE = ("learning_rate", "warmup_steps", "decay_steps")


@dataclasses.dataclass(frozen=True)
class Setup:
    """``record`` describes the run at step 0, and ``epochs`` are its passes over the data."""

    record: checkpoints.Record
    parallel: Parallelism
    optimizer: step.AdamW
    loop: LoopConfig
    attention: Estimate  # For one attention call.
    epochs: float


def set_up(options: TrainOptions, mesh: Mesh, saved: checkpoints.Record | None = None) -> Setup:
    """Builds and checks the run. If it resumes ``saved``, it keeps that run's sequence length, date
    and learning rate schedule unless a flag changes them.
    """
    parallel = _parallelism(options, mesh)
    _layout(options)
    check_batch(parallel, options.batch, options.accumulate)
    _optimizer(
        options, options.steps or STEPS, saved
    )  # Checks these flags before any data is read.
    config, tokenizer = model.load(options, saved)
    if options.export:
        check_export(config, export(options, options.export))
    length = options.length or (int(saved.settings["length"]) if saved else None)
    if length:
        model.for_length(options, config, length, saved)  # Likewise.
    # The weights may yet turn out to be in bfloat16.
    least = dataclasses.replace(config, frozen_dtype="bfloat16") if config.lora_rank else config
    _check_memory(options, least, length or 1, mesh)
    date = _date(saved)
    training, held_out = data.load(options, tokenizer, config.vocab_size, date)
    if length is None:
        longest = max(corpus.longest_whole for corpus in (training, held_out) if corpus)
        length = models.default_length(config, options.rotary_scaling, LENGTH, longest)
    config = model.for_length(options, config, length, saved)
    config = model.for_weights(options, config, tokenizer, training, saved)
    _check_memory(options, config, length, mesh)
    parallel = step.with_remat_policy(
        config, parallel, options.batch, length, options.accumulate, options.dry_run
    )
    loop, epochs = _loop(
        options, training.pack(length), held_out and held_out.pack(length), length, saved
    )
    optimizer = _optimizer(options, loop.steps, saved)
    parallel, attention = _with_layout(options, config, parallel, loop)
    settings: checkpoints.Settings = {
        "model": options.model,
        "origin": model.origin(options, saved),
        "date": date.isoformat(),
        "rotary_changed": bool(options.rotary_base or options.rotary_scaling),
        "data": loop.corpus.fingerprint,
        "data_format": token_file.FORMAT_VERSION,
        "length": loop.length,
        "seed": loop.seed,
        "batch": loop.batch,
        "dtype": str(parallel.dtype),
        **dataclasses.asdict(optimizer),
    }
    record = checkpoints.Record(0, 0, config, tokenizer, settings, model.base_model(options, saved))
    return Setup(record, parallel, optimizer, loop, attention, epochs)


def under_policy(options: TrainOptions, setup: Setup, policy: PolicyName) -> Setup:
    """The same run under another remat policy."""
    parallel = dataclasses.replace(
        setup.parallel, remat=policy, schedule=options.schedule, packed_window=None
    )
    parallel, attention = _with_layout(options, setup.record.config, parallel, setup.loop)
    return dataclasses.replace(setup, parallel=parallel, attention=attention)


def export(options: TrainOptions, folder: Path) -> Export:
    return Export(
        folder, options.export_dtype or "float32", adapter_only=bool(options.adapter_only)
    )


def check_processes_agree(options: TrainOptions, setup: Setup) -> None:
    """Refuses hosts that differ. With other data they would silently train on a mixture, and with
    other steps they would hang.
    """
    saved = checkpoints.steps(options.folder) if options.folder else None
    loop, settings = setup.loop, {**setup.record.settings, "model": None}
    intervals = (
        loop.steps,
        loop.checkpoint_every,
        loop.eval_every,
        loop.eval_batches,
        loop.accumulate,
    )
    held_out = loop.held_out and loop.held_out.fingerprint
    parallel = setup.parallel
    mesh = dict(parallel.mesh.shape), parallel.topology, options.schedule, options.tensor_mode
    settings["partial_dtype"] = options.partial_dtype
    run = settings, intervals, held_out, mesh, options.layout, parallel.remat
    shared = setup.record.config, run, saved, batches.has_grain()
    if len(set(processes.all_gather(zlib.crc32(repr(shared).encode())))) > 1:
        raise UsageError(
            "the processes differ in their options, data or checkpoints; give each the same"
            " command, files and packages, and a --checkpoint-dir that they share"
        )


def check_same_run(folder: Path, saved: checkpoints.Record, setup: Setup) -> list[str]:
    """Refuses another model or other data. Returns the harmless changes, in words."""
    new = setup.record
    old_config, new_config = vars(saved.config), dict(vars(new.config))
    # Neither these nor a rotary model's length change a step.
    del new_config["special_tokens"], new_config["other_fields"]
    if not new.config.features.learned_positions:
        del new_config["max_length"]
    differences = [
        _change(k, old_config, new_config) for k in new_config if old_config[k] != new_config[k]
    ]
    if saved.tokenizer.fingerprint != new.tokenizer.fingerprint:
        differences.append("another tokenizer")
    if saved.settings["origin"] != new.settings["origin"]:
        differences.insert(0, f"it began from --model {saved.settings['model']}")
    if differences:
        raise UsageError(
            f"{folder} holds a different model ({'; '.join(differences[:3])});"
            " repeat that run's options, or give a new --checkpoint-dir"
        )
    changed = [name for name in new.settings if saved.settings.get(name) != new.settings[name]]
    notes = []
    diagnostics = setup.loop.corpus.diagnostics
    if "data" in changed and saved.has_older_data_format:
        changed.remove("data")
        notes.append(
            "an older release began this run, and its tokens differ from today's, so some may be"
            " repeated or missed in this epoch; check that --data is that run's"
        )
    for name in (name for name in IDENTITY if name in changed):
        was = f"{flag_name(name)} {saved.settings[name]}"
        if name == "data":
            was = "other --data" + " or another chat template" * (
                "conversations" in diagnostics.kinds
            )
        raise UsageError(
            f"{folder} holds a run with {was}; repeat that to resume, or go on from its weights"
            f" with --model {folder} and a new --checkpoint-dir"
        )
    shown = (
        name for name in changed if name not in ("model", "data_format", "date", "rotary_changed")
    )
    return notes + [_change(name, saved.settings, new.settings) for name in shown]


def _change(name: str, old: Mapping[str, object], new: Mapping[str, object]) -> str:
    return f"{name} was {old.get(name)} and is now {new[name]}"


def _parallelism(options: TrainOptions, mesh: Mesh) -> Parallelism:
    switch = None
    if options.tensor_mode == "switch":
        switch = cais_jax.Switch(seed=options.seed, meter=cais_jax.Meter())
        if options.switch_entries is not None:
            switch = dataclasses.replace(switch, entries=options.switch_entries)
        if options.switch_line_bytes is not None:
            switch = dataclasses.replace(switch, line_bytes=options.switch_line_bytes)
    return Parallelism(
        mesh,
        dtype=options.dtype or devices.usual_dtype(mesh),
        schedule=options.schedule,
        topology=topologies.of_mesh(options.topology, mesh, options.group_size),
        implementation=devices.kernel(options.implementation, mesh),
        tensor_mode=choice("--tensor-mode", options.tensor_mode or "auto", MODES),
        partial_dtype=options.partial_dtype,
        switch=switch,
        remat=options.remat_option,
    )


def _layout(options: TrainOptions) -> Layout | None:
    return None if options.layout is None else choice("--layout", options.layout, LAYOUTS)


def _with_layout(
    options: TrainOptions, config: ModelConfig, parallel: Parallelism, loop: LoopConfig
) -> tuple[Parallelism, Estimate]:
    """`choose_layout`, for as many heads as attention takes at once."""
    if (policy := pinned_policy(parallel.remat)) and policy.group_heads:
        config = tiling.one_head_group(config, parallel, tiling.head_groups(config, parallel))
    return choose_layout(config, parallel, loop, _layout(options))


def _optimizer(options: TrainOptions, steps: int, saved: checkpoints.Record | None) -> step.AdamW:
    fresh = options.model in PRESETS or options.lora_rank
    schedule: dict[str, Any] = {
        "learning_rate": 3e-3 if options.model == "tiny" else 3e-4 if fresh else 3e-5,
        "warmup_steps": min(WARMUP_STEPS, (options.decay_steps or steps) // 5),
        "decay_steps": steps,
    }
    if saved:
        schedule = {name: saved.settings[name] for name in LR_SCHEDULE}
    schedule |= {
        name: value for name in LR_SCHEDULE if (value := getattr(options, name)) is not None
    }
    return step.AdamW(**schedule, weight_decay=options.weight_decay, clip=options.clip)


def _check_memory(options: TrainOptions, config: ModelConfig, length: int, mesh: Mesh) -> None:
    if not options.dry_run:  # A dry run says how much it would need.
        limits.check_training(config, options.batch, length, mesh, options.accumulate)


def _date(saved: checkpoints.Record | None) -> datetime.date:
    """For chat templates that write it: the day on which the run began, on process 0."""
    today = datetime.date.fromordinal(processes.all_gather(datetime.date.today().toordinal())[0])
    return datetime.date.fromisoformat(str(saved.settings.get("date", today))) if saved else today


def _loop(
    options: TrainOptions,
    training: Corpus,
    held_out: Corpus | None,
    length: int,
    saved: checkpoints.Record | None,
) -> tuple[LoopConfig, float]:
    """The loop's settings, and the number of epochs that will be done at its end."""
    done, position = (saved.step, saved.position) if saved else (0, 0)
    steps, sequences = options.steps or STEPS, training.sequences(length)
    if options.epochs is not None:
        steps = done + math.ceil((round(options.epochs * sequences, 6) - position) / options.batch)
    loop = LoopConfig(
        corpus=training,
        steps=max(steps, 1),
        batch=options.batch,
        length=length,
        seed=options.seed,
        accumulate=options.accumulate,
        held_out=held_out,
        eval_every=options.eval_every,
        eval_batches=options.eval_batches or EVAL_BATCHES,
        checkpoint_every=options.checkpoint_every or CHECKPOINT_EVERY,
    )
    return loop, (position + max(loop.steps - done, 0) * options.batch) / sequences
