"""``charm-jax generate``"""

import io
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from charm_cli._base import flags
from charm_cli._base.errors import UsageError
from charm_cli._base.output import Json, harmless, print_json
from charm_cli.runtime import devices, limits, models, startup

if TYPE_CHECKING:
    from charm_models import Tokenizer


@flags.grouped
def generate(
    source: models.ModelSource,
    prompt: Annotated[
        list[str] | None, typer.Option(help="The text to go on from; may repeat.")
    ] = None,
    prompt_file: Annotated[list[Path] | None, typer.Option(help="The same, from a file.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Make the prompt a user's turn, by the chat template.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="With --chat: a system message.")] = None,
    max_new_tokens: Annotated[
        int, typer.Option(help="Stop after this many.", min=1, max=limits.MOST_SIZE)
    ] = 100,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample from this much probability.")] = 1.0,
    seed: Annotated[int, typer.Option(help="Of the sampling.", min=0, max=2**31 - 1)] = 0,
    rotary_base: models.RotaryBase = None,
    rotary_scaling: models.RotaryScaling = None,
    mesh: devices.MeshFlag = None,
    dtype: models.Dtype = None,
    json: Json = False,
) -> None:
    """Sample from a checkpoint or a pretrained model."""
    if prompt and prompt_file:
        raise UsageError("--prompt and --prompt-file both give the prompt; keep one")
    if system is not None and not chat:
        raise UsageError("--system does nothing without --chat; add that or drop it")
    if source.chat_template and not chat:
        raise UsageError("--chat-template does nothing without --chat; add that or drop it")
    if chat and not (prompt or prompt_file):
        raise UsageError("--chat needs the user's turn; give a --prompt")
    sizes = devices.parse_mesh(mesh)
    if sizes and sizes["data"] > 1:
        raise UsageError(f"--mesh {mesh}: prompts are not split over data; use seq or tensor")

    import charm_models
    import numpy as np
    from charm_models.data import readers
    from charm_models.model import generation
    from charm_models.parallel.parallelism import Parallelism

    with startup.started(startup.DeviceFlags(mesh), cpu_devices=1) as grid, models.loading():
        generation.Sampling(temperature, top_k, top_p)
        config, tokenizer = source.load_config(), source.load_tokenizer()
        texts = [readers.read_text(path) for path in prompt_file] if prompt_file else prompt or [""]
        prompts = [_encode(tokenizer, text, chat, system) for text in texts]
        for tokens in prompts:
            generation.check_prompt(config, np.array(tokens), max_new_tokens)
        length = max(map(len, prompts)) + max_new_tokens - 1
        slots, slot = len(prompts) * length, 2 * config.kv_heads * config.head_dim
        state = config.linear_heads * config.linear_key_dim * config.linear_value_dim
        cache = limits.HALF * len(config.layers_of("attention")) * slots * slot
        cache += 4 * len(config.layers_of("linear_attention")) * len(prompts) * state  # In float32.
        limits.check_memory(f"a cache of {slots:,} tokens", cache, grid)
        config = models.extended(config, length, rotary_base, rotary_scaling)
        gpt = source.load_model(config, Parallelism(grid, dtype or devices.usual_dtype(grid)))

    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"seed": seed, "stop_tokens": tokenizer.end_tokens}
    answers: Iterable[Iterable[int]]
    if len(prompts) == 1:  # Its tokens are shown as they come.
        answers = [charm_models.generate(gpt, prompts[0], max_new_tokens, **options)]
    else:
        answers = charm_models.generate_batch(gpt, prompts, max_new_tokens, **options)
    if json:
        documents = [
            {"prompt": text, "text": "".join(tokenizer.decode_stream(ids, tokens)), "tokens": ids}
            for text, tokens, ids in zip(texts, prompts, map(list, answers), strict=True)
        ]
        print_json(documents if len(documents) > 1 else documents[0])
        return
    for number, (text, tokens, new) in enumerate(zip(texts, prompts, answers, strict=True), 1):
        heading = f"--- {number} ---\n" * (len(texts) > 1)
        _show(heading + ("" if chat else text), tokenizer.decode_stream(new, tokens))


def _encode(tokenizer: "Tokenizer", text: str, chat: bool, system: str | None) -> list[int]:
    if chat:
        turns = [("system", system)] * (system is not None) + [("user", text)]
        messages = [{"role": role, "content": content} for role, content in turns]
        return tokenizer.encode_chat(messages, add_generation_prompt=True)
    # With no prompt, the end of one document stands for the start of the next.
    return tokenizer.encode(text) or list(tokenizer.end_tokens[:1])


def _show(start: str, pieces: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can say what the locale can't.
    shown = harmless if sys.stdout.isatty() else str  # A file or a pipe gets the text as it is.
    print(shown(start), end="", flush=True)
    for piece in pieces:
        print(shown(piece), end="", flush=True)
    print()
