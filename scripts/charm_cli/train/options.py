"""The options of ``charm-jax train``, which come from flags or a TOML file."""

import dataclasses
import difflib
import functools
import tomllib
import types
import typing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer
from typer.models import OptionInfo

from charm_cli._base.errors import UsageError, usage_errors
from charm_cli._base.flags import choice, flag_name
from charm_cli._base.output import Json
from charm_cli.runtime import corpora, devices, models
from charm_cli.runtime.devices import PEER_TIMEOUT
from charm_cli.runtime.limits import MOST_SIZE

if TYPE_CHECKING:
    from charm_models.parallel.remat import Remat

MODEL, DATA, OPTIMIZER, SHARDING, OUTPUT = "Model", "Data", "Optimizer", "Sharding", "Output"
SIZES = ("layers", "width", "hidden", "heads", "kv_heads", "head_dim", "vocab_size")
CHECKPOINT_EVERY, KEEP, EVAL_BATCHES = 100, 3, 16
LENGTH, STEPS, WARMUP_STEPS = 256, 50, 10


def _flag(panel: str, text: str, min: int | None = None, max: int | None = None) -> OptionInfo:
    return typer.Option(help=text, rich_help_panel=panel, min=min, max=max)


def _size(text: str) -> OptionInfo:
    return _flag(MODEL, f"{text}, in place of the preset's.", min=1, max=MOST_SIZE)


def _read_file(context: typer.Context, path: Path | None) -> Path | None:
    """Makes the file's values the defaults, so that flags win."""
    if path is not None:
        with usage_errors():
            context.default_map = read_options(path)
    return path


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    # fmt: off
    config: Annotated[Path | None, typer.Option(
        help="A TOML file of these options. Flags win.", callback=_read_file, is_eager=True)] = None

    model: Annotated[str, _flag(MODEL,
        "tiny, gpt3-350m, gpt3-1.3b, llama3-8b, a hub name, or a folder (a run's too).")] = "tiny"
    revision: Annotated[str | None, _flag(MODEL, models.REVISION)] = None
    tokenizer: Annotated[str | None, _flag(MODEL,
        "bytes, a Hugging Face name or a folder. Default: the model's; bytes for a preset.")] = None
    chat_template: Annotated[Path | None, _flag(MODEL, models.CHAT_TEMPLATE)] = None
    base: Annotated[str | None, _flag(MODEL, models.BASE_MODEL)] = None
    layers: Annotated[int | None, _size("Layers")] = None
    width: Annotated[int | None, _size("The residual stream's size")] = None
    hidden: Annotated[int | None, _size("The MLP's size")] = None
    heads: Annotated[int | None, _size("Query heads")] = None
    kv_heads: Annotated[int | None, _size("Key and value heads")] = None
    head_dim: Annotated[int | None, _size("A head's size")] = None
    vocab_size: Annotated[int | None, _size("The vocabulary's size")] = None
    rotary_base: Annotated[float | None, _flag(MODEL, models.ROTARY_BASE)] = None
    rotary_scaling: Annotated[str | None, _flag(MODEL, models.ROTARY_SCALING)] = None
    lora_rank: Annotated[int | None, _flag(MODEL,
        "Train only LoRA adapters of this rank.", min=1)] = None
    lora_alpha: Annotated[float | None, _flag(MODEL,
        "Scale the adapters by this over their rank. Default: the rank.")] = None
    lora_targets: Annotated[str | None, _flag(MODEL,
        "Matrices such as query,value,up, or PEFT's q_proj and so on. Default: all.")] = None
    lora_token_rows: Annotated[bool | None, _flag(MODEL,
        "Train the embeddings of the data's special tokens too. Default: where untrained.")] = None

    data: Annotated[list[Path] | None, _flag(DATA,
        "A file, folder or glob of text, chats or tokens; may repeat. Default: pydoc.")] = None
    field: Annotated[str | None, _flag(DATA, corpora.FIELD)] = None
    format: Annotated[str | None, _flag(DATA, corpora.FORMAT)] = None
    token_dtype: Annotated[str | None, _flag(DATA, corpora.TOKEN_DTYPE)] = None
    batch: Annotated[int, _flag(DATA,
        "Sequences in a step, over all devices.", min=1, max=MOST_SIZE)] = 8
    length: Annotated[int | None, _flag(DATA,
        f"Tokens in a sequence. Default: {LENGTH} or the longest chat, up to the model's.",
        min=1, max=MOST_SIZE)] = None
    seed: Annotated[int, _flag(DATA,
        "Of the initial weights and the shuffle.", min=0, max=2**31 - 1)] = 0
    cache_dir: Annotated[Path | None, _flag(DATA, "Keep tokenized data here for reuse.")] = None
    eval_data: Annotated[list[Path] | None, _flag(DATA, "Held-out data; may repeat.")] = None
    holdout: Annotated[float | None, _flag(DATA,
        "Hold out this fraction from the end of the data.")] = None
    eval_every: Annotated[int | None, _flag(DATA,
        "Steps between evaluations. Default: one at the end.", min=1)] = None
    eval_batches: Annotated[int | None, _flag(DATA,
        f"The most batches in an evaluation. Default: {EVAL_BATCHES}.", min=1)] = None

    steps: Annotated[int | None, _flag(OPTIMIZER,
        f"The step at which the run ends. Default: {STEPS}.", min=1)] = None
    epochs: Annotated[float | None, _flag(OPTIMIZER,
        "End after this many passes over the data, in place of --steps.")] = None
    learning_rate: Annotated[float | None, _flag(OPTIMIZER,
        "The peak. Default: 3e-3 for tiny, 3e-4 for a preset or LoRA, else 3e-5.", min=0)] = None
    warmup_steps: Annotated[int | None, _flag(OPTIMIZER,
        f"Steps to reach the peak. Default: {WARMUP_STEPS}, or a fifth of the run.", min=0)] = None
    decay_steps: Annotated[int | None, _flag(OPTIMIZER,
        "The step at which the rate is down to a tenth. Default: the last.", min=1)] = None
    weight_decay: Annotated[float, _flag(OPTIMIZER, "AdamW's, on matrices.", min=0)] = 0.1
    clip: Annotated[float, _flag(OPTIMIZER, "The largest gradient norm; 0 for any.", min=0)] = 1.0
    accumulate: Annotated[int, _flag(OPTIMIZER, "Take each batch in this many parts.", min=1)] = 1

    mesh: devices.MeshFlag = None
    schedule: Annotated[str, _flag(SHARDING, "Attention's: auto, charm, ring, ...")] = "auto"
    layout: Annotated[str | None, _flag(SHARDING,
        "The tokens' order: contiguous, zigzag, striped or snake. Default: by the data.")] = None
    group_size: Annotated[int | None, _flag(SHARDING,
        "Devices along seq that share fast links. Default: from the mesh.", min=1)] = None
    topology: Annotated[str | None, _flag(SHARDING,
        "For auto: a preset, a TOML file, a group size or 'measure'. Default: the mesh's.")] = None
    implementation: Annotated[str | None, _flag(SHARDING,
        "Attention's kernel: xla, pallas or pallas_deterministic. Default: the fastest.")] = None
    tensor_mode: Annotated[str | None, _flag(SHARDING,
        "auto, barrier, overlap, nvlink or switch. Default: auto.")] = None
    partial_dtype: Annotated[str | None, _flag(SHARDING,
        "Of the sums that cross the tensor axis: bfloat16 or float32. Default: --dtype.")] = None
    switch_entries: Annotated[int | None, _flag(SHARDING,
        "Lines in a merging table.", max=MOST_SIZE)] = None
    switch_line_bytes: Annotated[int | None, _flag(SHARDING,
        "The size of a line.", max=MOST_SIZE)] = None
    dtype: Annotated[str | None, _flag(SHARDING,
        "Of the arithmetic: bfloat16 (default on accelerators) or float32.")] = None
    remat_policy: Annotated[str | None, _flag(SHARDING,
        "What the backward pass keeps: save_all, save_matmuls, recompute, tile_mlp, offload or"
        " recompute_attention. Default: auto, the fastest that fits.")] = None
    remat: Annotated[bool | None, _flag(SHARDING,
        "Short for --remat-policy recompute, or save_all.")] = None

    checkpoint_dir: Annotated[str | None, _flag(OUTPUT,
        "Save in this folder or gs:// URL, and resume from it.")] = None
    checkpoint_every: Annotated[int | None, _flag(OUTPUT,
        f"Steps between checkpoints. Default: {CHECKPOINT_EVERY}.", min=1)] = None
    keep: Annotated[int | None, _flag(OUTPUT,
        f"How many checkpoints to keep. Default: {KEEP}.", min=1)] = None
    metrics: Annotated[Path | None, _flag(OUTPUT, "Write a line of JSON here each step.")] = None
    tensorboard: Annotated[Path | None, _flag(OUTPUT, "Write TensorBoard's scalars here.")] = None
    export: Annotated[Path | None, _flag(OUTPUT,
        "At the end, write a new folder that transformers loads.")] = None
    export_dtype: Annotated[str | None, _flag(OUTPUT,
        "Of the exported weights: float32 (default) or bfloat16.")] = None
    adapter_only: Annotated[bool | None, typer.Option("--adapter-only", rich_help_panel=OUTPUT,
        help="Export only the LoRA adapter, for PEFT.")] = None
    dry_run: Annotated[bool, typer.Option("--dry-run", rich_help_panel=OUTPUT,
        help="Print the data, parameters, memory, schedule and kernel, and stop.")] = False
    gpu: Annotated[str | None, _flag(OUTPUT,
        "With --dry-run: size --mesh on a100, l20, h100, h200, b200 or gb200, here or not.")] = None
    json: Json = False

    coordinator: devices.Coordinator = None
    processes: devices.Processes = None
    process_id: devices.ProcessId = None
    slurm: devices.Slurm = False
    peer_timeout: Annotated[int | None, typer.Option(min=10,
        help=f"Seconds until a silent process counts as dead. Default: {PEER_TIMEOUT}.")] = None
    # fmt: on

    @functools.cached_property
    def folder(self) -> Path | None:
        """The folder of the checkpoints."""
        from charm_models.training.run_folder import location

        return None if self.checkpoint_dir is None else location(self.checkpoint_dir)

    @property
    def remat_option(self) -> "Remat":
        """The model's ``remat``."""
        from charm_models.parallel.remat import POLICIES

        if self.remat_policy is None:
            return "auto" if self.remat is None else self.remat
        return cast("Remat", choice("--remat-policy", self.remat_policy, ["auto", *POLICIES]))

    def __post_init__(self) -> None:
        if self.remat is not None and self.remat_policy is not None:
            flag = "--remat" if self.remat else "--no-remat"
            raise UsageError(f"{flag} and --remat-policy both say what to recompute; keep one")
        if self.eval_data and self.holdout is not None:
            raise UsageError("--eval-data and --holdout both give held-out data; keep one")
        if self.steps is not None and self.epochs is not None:
            raise UsageError("--steps and --epochs both end the run; keep one")
        if self.epochs is not None and not 0 < self.epochs < MOST_SIZE:
            raise UsageError(f"--epochs {self.epochs} is no number of passes; give one such as 3")
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise UsageError(f"--holdout {self.holdout} is no fraction; give one such as 0.01")
        if self.group_size and (self.topology or "").isdecimal():
            raise UsageError(
                f"--topology {self.topology} and --group-size both size groups; keep one"
            )
        joins = (self.coordinator, self.processes, self.process_id) != (None,) * 3 or self.slurm
        if self.gpu is not None and (joins or self.topology == "measure"):
            raise UsageError(
                "--gpu sizes a cluster that is not here, from one process; drop the flags that"
                " join other processes, and --topology measure"
            )
        tensor = (devices.parse_mesh(self.mesh) or {}).get("tensor", 1)
        for names, met, needed in [
            ("checkpoint_every keep", self.checkpoint_dir, "--checkpoint-dir"),
            ("eval_every eval_batches", self.eval_data or self.holdout, "--eval-data or --holdout"),
            ("field format token_dtype cache_dir", self.data or self.eval_data, "--data"),
            ("tensor_mode", tensor > 1, "a tensor axis, as in --mesh seq=2,tensor=4"),
            ("partial_dtype", tensor > 1, "a tensor axis, as in --mesh seq=2,tensor=4"),
            (
                "switch_entries switch_line_bytes",
                self.tensor_mode == "switch",
                "--tensor-mode switch",
            ),
            ("lora_alpha lora_targets lora_token_rows adapter_only", self.lora_rank, "--lora-rank"),
            ("export_dtype adapter_only", self.export, "--export"),
            ("gpu", self.dry_run, "--dry-run"),
            ("peer_timeout", self.coordinator or self.slurm, "--coordinator or --slurm"),
        ]:
            for name in names.split():
                if getattr(self, name) is not None and not met:
                    raise UsageError(
                        f"{flag_name(name)} does nothing without {needed}; add that or drop it"
                    )


def read_options(path: Path) -> dict[str, object]:
    """Keys are flags without their dashes. Paths in the file count from the file's folder."""
    from charm_models.data.readers import read_text

    text = read_text(path).rstrip("\x1a")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}; write lines such as steps = 100"
        ) from error
    if not document:
        raise UsageError(f"{path} has no options; write lines such as steps = 100")
    hints = typing.get_type_hints(TrainOptions)
    del hints["config"]
    values: dict[str, object] = {}
    for key, value in document.items():
        name = key.replace("-", "_")
        if name not in hints:
            close = difflib.get_close_matches(name.lower(), hints, 1)
            fix = f"did you mean {close[0]}?" if close else "see charm-jax train --help"
            if isinstance(value, dict):
                fix = "put options at the top, under no [heading]"
            raise UsageError(f"{path}: unknown option {key!r}; {fix}")
        if name in values:
            raise UsageError(f"{path}: {key} is given twice; keep one")
        values[name] = _convert(value, hints[name], path, key)
    return values


def _convert(value: object, hint: type, path: Path, key: str) -> object:
    kind = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
    if value in ("", []):
        raise UsageError(f"{path}: {key} is empty; give it a value, or drop the line")
    if isinstance(value, str) and "\0" in value:
        raise UsageError(f"{path}: {key} has a null character; remove it")
    if key == "mesh" and isinstance(value, dict):
        return ",".join(f"{axis}={size}" for axis, size in value.items())
    if key.replace("-", "_") == "lora_targets" and isinstance(value, list):
        return ",".join(map(str, value))
    if typing.get_origin(kind) is list:
        return [
            _convert(x, Path, path, key) for x in (value if isinstance(value, list) else [value])
        ]
    if isinstance(value, str) and "://" in value:
        return value
    if (kind is Path or key.replace("-", "_") == "checkpoint_dir") and isinstance(value, str):
        return kind(path.parent / Path(value).expanduser())
    if key in ("model", "tokenizer", "base") and isinstance(value, str) and value.startswith("."):
        return str(path.parent / value)
    if key == "topology" and type(value) in (int, str):
        from charm_jax.cluster.topology import PRESETS

        is_name = str(value).isdecimal() or value in (*PRESETS, "measure")
        return str(value if is_name else path.parent / Path(str(value)).expanduser())
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false"}
    raise UsageError(f"{path}: {key} is {value!r}; give {wanted.get(kind, 'text in quotes')}")
