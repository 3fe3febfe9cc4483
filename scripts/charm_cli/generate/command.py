"""``charm-jax generate``"""

import io
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from charm_cli._base.mistakes import Mistake, mistakes
from charm_cli._base.output import Json, harmless, print_json, say
from charm_cli.runtime import devices, limits, startup


def generate(
    prompt: Annotated[str | None, typer.Option(help="The text to go on from.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="The same, from a file.")] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "--checkpoint-dir",
            help="A Hugging Face name, a model's folder, or a run's folder of checkpoints.",
        ),
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="In place of the model's own.")] = None,
    max_new_tokens: Annotated[
        int, typer.Option(help="Stop after this many.", min=1, max=limits.MOST_SIZE)
    ] = 100,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample from this much probability.")] = 1.0,
    seed: Annotated[int, typer.Option(help="Of the sampling.", min=0, max=2**31 - 1)] = 0,
    mesh: devices.MeshFlag = None,
    dtype: Annotated[
        str | None, typer.Option(help="bfloat16 (default on accelerators) or float32.")
    ] = None,
    json: Json = False,
) -> None:
    """Sample from a checkpoint or a pretrained model."""
    if model is None:
        raise Mistake("give --model: a Hugging Face name, or the --checkpoint-dir of a run")
    if prompt is not None and prompt_file is not None:
        raise Mistake("--prompt and --prompt-file both give the prompt; keep one")
    sizes = devices.parse_mesh(mesh)
    if sizes and sizes["data"] > 1:
        raise Mistake(f"--mesh {mesh}: one prompt can't be split over data; use seq or tensor")

    import charm_models
    import numpy as np
    from charm_models.data import readers
    from charm_models.model import generation
    from charm_models.model.config import PRESETS
    from charm_models.training import pretrained

    if model in PRESETS:
        raise Mistake(f"{model} has no weights; train it, and give that run's --checkpoint-dir")
    with (
        startup.started(startup.Where(mesh), cpu_devices=1) as grid,
        mistakes(),
        warnings.catch_warnings(),
    ):
        warnings.showwarning = lambda message, *_: say(f"warning: {message}")
        generation.Sampling(temperature, top_k, top_p)
        config = pretrained.load_config(model)
        coder = charm_models.load_tokenizer(tokenizer or model)
        text = readers.read_text(prompt_file) if prompt_file else prompt or ""
        # With no prompt, the end of one document stands for the start of the next.
        tokens = coder.encode(text) or list(coder.end_tokens[:1])
        generation.check_prompt(config, np.array(tokens), max_new_tokens)
        slots, slot = len(tokens) + max_new_tokens, 2 * config.kv_heads * config.head_dim
        cache = limits.HALF * config.layers * slots * slot
        limits.check_memory(f"a cache of {slots:,} tokens", cache, grid)
        gpt = charm_models.from_pretrained(
            model, mesh=grid, dtype=dtype or devices.usual_dtype(grid)
        )
    new = charm_models.generate(
        gpt,
        tokens,
        max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop_tokens=coder.end_tokens,
    )
    if json:
        ids = list(new)
        print_json(
            {"prompt": text, "text": "".join(coder.decode_stream(ids, tokens)), "tokens": ids}
        )
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can say what the locale can't.
    shown = harmless if sys.stdout.isatty() else str  # A file or a pipe gets the text as it is.
    print(shown(text), end="", flush=True)
    for piece in coder.decode_stream(new, tokens):
        print(shown(piece), end="", flush=True)
    print()
