"""Reads a Hugging Face tokenizer's files."""

from pathlib import Path

from charm_models.hf import hub
from charm_models.model.extras import require
from charm_models.model.tokenizer import Tokenizer

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
)


def load_hf_tokenizer(source: str | Path) -> Tokenizer:
    """That of a model in a folder or on the Hugging Face hub."""
    folder = hub.fetch(source, "config.json", *FILES)
    if not (folder / "tokenizer.json").is_file():
        if _settings(folder, "config.json").get("charm_tokenizer") == "bytes":
            return Tokenizer()
        raise ValueError(
            f"{source} has no tokenizer.json; name a model that has one, or bytes, as the tokenizer"
        )
    require("tokenizers")
    present = [folder / name for name in FILES if (folder / name).is_file()]
    try:
        files = {path.name: path.read_text("utf-8-sig") for path in present}
        tokenizer = Tokenizer(files)
        _ = tokenizer.vocab_size  # Parses them.
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise ValueError(
            f"can't read the tokenizer of {source} ({error}); fix or download it again"
        ) from error
    return Tokenizer(files, _end_tokens(folder, tokenizer))


def _end_tokens(folder: Path, tokenizer: Tokenizer) -> tuple[int, ...]:
    name = _settings(folder, "tokenizer_config.json").get("eos_token")
    name = name.get("content") if isinstance(name, dict) else name
    tokens = [tokenizer._backend.token_to_id(name)] if name else []
    for file in ("generation_config.json", "config.json"):
        listed = _settings(folder, file).get("eos_token_id")
        tokens += listed if isinstance(listed, list) else [listed]
    return tuple(dict.fromkeys(token for token in tokens if token is not None))


def _settings(folder: Path, name: str) -> hub.Document:
    return hub.read_json(folder / name) if (folder / name).is_file() else {}
