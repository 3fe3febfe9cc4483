"""The flags that name a model and extend its context, for every command that opens one."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from charm_cli._base.errors import UsageError, usage_errors
from charm_cli._base.flags import choice
from charm_cli._base.output import say

if TYPE_CHECKING:
    from charm_models import GPT, ModelConfig, Tokenizer
    from charm_models.parallel.parallelism import Parallelism

LENGTH_UNIT = 128
REVISION = "A branch, tag or commit of a model on the hub."
ROTARY_BASE = "The rotary base (theta), in place of the model's."
ROTARY_SCALING = (
    "Stretch rotary positions: yarn, linear or llama3. To the length, by a factor as yarn:4, or"
    " from another original length as yarn:4:32768."
)
CHAT_TEMPLATE = "A Jinja file, in place of the tokenizer's chat template."
BASE_MODEL = "Where the base model of a run's LoRA adapters is, if it has moved."
RotaryBase = Annotated[float | None, typer.Option(help=ROTARY_BASE)]
RotaryScaling = Annotated[str | None, typer.Option(help=ROTARY_SCALING)]
Dtype = Annotated[str | None, typer.Option(help="bfloat16 (default on accelerators) or float32.")]


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """The flags that name a model with weights, and its tokenizer."""

    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "--checkpoint-dir",
            help="A Hugging Face name, a model's folder, or a run's folder of checkpoints.",
        ),
    ] = None
    revision: Annotated[str | None, typer.Option(help=REVISION)] = None
    tokenizer: Annotated[str | None, typer.Option(help="In place of the model's own.")] = None
    chat_template: Annotated[Path | None, typer.Option(help=CHAT_TEMPLATE)] = None
    base: Annotated[str | None, typer.Option(help=BASE_MODEL)] = None

    def __post_init__(self) -> None:
        if self.model is None:
            raise UsageError("give --model: a Hugging Face name, or the --checkpoint-dir of a run")

    @property
    def name(self) -> str:
        from charm_models.hf import hub
        from charm_models.model.config import PRESETS

        if self.model in PRESETS:
            raise UsageError(
                f"{self.model} has no weights; train it, and give that run's --checkpoint-dir"
            )
        return str(hub.at_revision(str(self.model), self.revision))

    def load_config(self) -> "ModelConfig":
        from charm_models.training import pretrained

        return pretrained.load_config(self.name)

    def load_tokenizer(self) -> "Tokenizer":
        from charm_models.training import pretrained

        tokenizer = pretrained.load_tokenizer(self.tokenizer or self.name)
        return with_chat_template(tokenizer, self.chat_template)

    def load_model(self, config: "ModelConfig", parallel: "Parallelism") -> "GPT":
        from charm_models.model.gpt import make_gpt
        from charm_models.training import pretrained

        config = pretrained.untie_if_needed(self.name, config)
        arrays = pretrained.load_weights(self.name, config, parallel, warnings.warn, self.base)
        return make_gpt(config, parallel, arrays)


@contextlib.contextmanager
def loading(warn: Callable[[str], None] = lambda text: say(f"warning: {text}")) -> Iterator[None]:
    """While a model or data loads: reports a refusal as a usage error, and each warning once."""
    with usage_errors(), warnings.catch_warnings():
        said: set[str] = set()

        def show(message: Warning | str, *_: object, **__: object) -> None:
            if str(message) not in said:
                said.add(str(message))
                warn(str(message))

        warnings.showwarning = show
        yield


def with_chat_template(tokenizer: "Tokenizer", path: Path | None) -> "Tokenizer":
    from charm_models.data.readers import read_text

    if path is None:
        return tokenizer
    source = read_text(path.expanduser()).rstrip()  # An editor's blank lines would be tokens.
    try:
        return tokenizer.with_chat_template(source)
    except ValueError as error:
        raise UsageError(f"--chat-template {path}: {error}") from error


def extended(
    config: "ModelConfig",
    length: int,
    base: float | None,
    scaling: str | None,
    may_shorten: bool = False,
) -> "ModelConfig":
    """The config for ``length`` tokens, under ``--rotary-base`` and ``--rotary-scaling``."""
    from charm_models.model import rotary
    from charm_models.training import context_extension

    if scaling is None:
        return context_extension.extended(config, length, base)
    kind, stated, original = _scaling_flag(config, scaling)
    factor = length / original if stated is None else stated
    if not 1 < factor < math.inf and not config.features.learned_positions:
        raise UsageError(
            f"--rotary-scaling {scaling} needs a factor above 1, as in {kind}:4"
            + (f", since {length:,} tokens fit the model's {original:,}" if stated is None else "")
        )
    stretch = (
        rotary.YaRN(factor, original)
        if kind == "yarn"
        else rotary.RotaryScaling(factor, original if kind == "llama3" else None)
    )
    return context_extension.extended(config, length, base, stretch, may_shorten)


def default_length(config: "ModelConfig", scaling: str | None, usual: int, needed: int) -> int:
    """The default of ``--length``: ``usual``, or enough for a chat of ``needed`` tokens, but no
    more than the model's context.
    """
    from charm_models.model.rotary import YaRN

    most: float = (
        config.max_context if isinstance(config.rotary_scaling, YaRN) else config.max_length
    )
    if scaling is not None:
        _, factor, original = _scaling_flag(config, scaling)
        most = math.inf if factor is None else max(most, factor * original)
        usual = min(usual, config.max_length) if factor is None else usual
    return int(min(max(usual, -(-needed // LENGTH_UNIT) * LENGTH_UNIT), most))


def _scaling_flag(config: "ModelConfig", text: str) -> tuple[str, float | None, int]:
    """``KIND[:FACTOR[:ORIGINAL_LENGTH]]``. The new scaling takes the place of the model's own."""
    from charm_models.training import context_extension

    name, number, length = (*text.split(":", 2), "", "")[:3]
    kind = choice("--rotary-scaling", name, ("yarn", "linear", "llama3"))
    if length and (kind == "linear" or not length.isdecimal() or int(length) < 1):
        raise UsageError(
            f"--rotary-scaling {text}: yarn and llama3 take an original length, as in yarn:4:32768"
        )
    try:
        factor = float(number) if number else None
    except ValueError:
        factor = math.nan
    return kind, factor, int(length) if length else context_extension.unscaled_length(config)
