"""Reads a Hugging Face tokenizer's files."""

from pathlib import Path

from charm_models._base.extras import require
from charm_models.hf import hub, multimodal
from charm_models.tokenizer import settings
from charm_models.tokenizer.tokenizer import Tokenizer

FILES = (
    settings.VOCABULARY,
    settings.CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    settings.TEMPLATE,
    f"{settings.MORE_TEMPLATES}*.jinja",
)


def load_hf_tokenizer(source: str | Path) -> Tokenizer:
    """The tokenizer of a model in a folder or on the Hugging Face hub."""
    folder = hub.fetch(source, "config.json", *FILES)
    config, is_bytes = (
        _settings(folder, "config.json"),
        not (folder / settings.VOCABULARY).is_file(),
    )
    if is_bytes and config.get("charm_tokenizer") != "bytes":
        raise ValueError(
            f"{source} has no tokenizer.json; name a model that has one, or bytes, as the tokenizer"
        )
    if not is_bytes:
        require("tokenizers")
    present = [path for pattern in FILES for path in sorted(folder.glob(pattern)) if path.is_file()]
    try:
        files = {p.relative_to(folder).as_posix(): p.read_text("utf-8-sig") for p in present}
        if is_bytes:
            return Tokenizer({name: text for name, text in files.items() if name.endswith("jinja")})
        files = settings.with_class_of(files, config.get("model_type"))
        files[settings.VOCABULARY] = settings.completed(files, config.get("model_type"))
        tokenizer = Tokenizer(files)
        _ = tokenizer.vocab_size, tokenizer.chat_templates  # Parses them.
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise ValueError(
            f"can't read the tokenizer of {source} ({error}); fix or download it again"
        ) from error
    return Tokenizer(files, _end_tokens(folder, tokenizer)).with_turn_end()


def _end_tokens(folder: Path, tokenizer: Tokenizer) -> tuple[int, ...]:
    name = settings.named_tokens(tokenizer.files).get("eos_token")
    tokens = [tokenizer.added_tokens.get(name)] if name else []
    for file in ("generation_config.json", "config.json"):
        listed = multimodal.text_config(_settings(folder, file)).get("eos_token_id")
        tokens += listed if isinstance(listed, list) else [listed]
    return tuple(dict.fromkeys(token for token in tokens if token is not None))


def _settings(folder: Path, name: str) -> hub.JsonObject:
    return hub.read_json(folder / name) if (folder / name).is_file() else {}
