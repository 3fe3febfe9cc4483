"""What the files beside ``tokenizer.json`` say, read as ``transformers`` 5 reads them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

Files = Mapping[str, str]  # The text of each, by its name.
VOCABULARY, CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates/"
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
STANDARD_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# The tokens that each of transformers' classes has where the files name none.
CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
CLASS_TOKENS["Qwen3_5Tokenizer"] = CLASS_TOKENS["Qwen2Tokenizer"]


def read(files: Files) -> dict[str, Any]:
    """The tokenizer's settings. ``special_tokens_map.json`` overrides ``tokenizer_config.json``,
    unless that lists its added tokens.
    """
    settings = json.loads(files.get(CONFIG, "{}"))
    if "added_tokens_decoder" not in settings:
        settings |= json.loads(files.get("special_tokens_map.json", "{}"))
    if isinstance(settings.get("extra_special_tokens"), dict):
        settings |= settings.pop("extra_special_tokens")
    return CLASS_TOKENS.get(_class_name(settings), {}) | settings


def named_tokens(files: Files) -> dict[str, str]:
    """The text of each named token, such as ``eos_token``. A chat template gets them as
    variables."""
    return {name: token["content"] for name, token in _named(read(files)).items()}


def templates(files: Files) -> dict[str, str]:
    """The chat templates by name. Those in files of their own replace all of the config's."""
    found = {
        name.removeprefix(MORE_TEMPLATES).removesuffix(".jinja"): text
        for name, text in files.items()
        if name.startswith(MORE_TEMPLATES)
    }
    if TEMPLATE in files:
        found = {"default": files[TEMPLATE], **found}
    listed = read(files).get("chat_template") or {}
    if isinstance(listed, list):
        listed = {each["name"]: each["template"] for each in listed}
    return found or ({"default": listed} if isinstance(listed, str) else listed)


def with_template(files: Files, source: str) -> dict[str, str]:
    """The files with this chat template and no other."""
    kept = {name: text for name, text in files.items() if not name.startswith(MORE_TEMPLATES)}
    if "chat_template" in (config := json.loads(files.get(CONFIG, "{}"))):
        del config["chat_template"]
        kept[CONFIG] = json.dumps(config, indent=2, ensure_ascii=False)
    return kept | {TEMPLATE: source}


def with_class_of(files: Files, model_type: object) -> dict[str, str]:
    """The files, naming the tokenizer class that transformers uses for this type of model.

    Qwen3.5's name Qwen2's, which cuts words at combining marks. transformers overrules that for
    the model that also sees images, but would not for an export of its text model.
    """
    config = json.loads(files.get(CONFIG, "{}"))
    if model_type != "qwen3_5" or _class_name(config) != "Qwen2Tokenizer":
        return dict(files)
    config["tokenizer_class"] = "Qwen3_5Tokenizer"
    return {**files, CONFIG: json.dumps(config, indent=2, ensure_ascii=False)}


def completed(files: Files, model_type: object) -> str:
    """``tokenizer.json`` with what the other files add to it, so that it can be used alone."""
    settings, given = read(files), json.loads(files[VOCABULARY])
    description = given | {"added_tokens": _added_tokens(given, settings, files)}
    # Some of transformers' classes cut a text into words their own way, whatever the file says.
    # For these two model types, the class that the config names is not used.
    kind = None if model_type in ("mistral", "qwen2") else _class_name(settings)
    if kind == "LlamaTokenizer" and given["model"].get("byte_fallback"):
        description |= _llama_spaces(settings)
    elif kind == "GPT2Tokenizer":
        words = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
        words["add_prefix_space"] = bool(settings.get("add_prefix_space"))
        description |= {"normalizer": None, "pre_tokenizer": words}
    return (
        files[VOCABULARY] if description == given else json.dumps(description, ensure_ascii=False)
    )


def _class_name(settings: Mapping[str, Any]) -> str:
    return str(settings.get("tokenizer_class")).removesuffix("Fast")


def _named(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    names = dict.fromkeys([*STANDARD_TOKENS, *(key for key in settings if key.endswith("_token"))])
    return {
        name: _special(token)
        for name in names
        if isinstance(token := settings.get(name), str | dict) and token
    }


def _special(token: str | Mapping[str, Any]) -> dict[str, Any]:
    return {**({"content": token} if isinstance(token, str) else token), "special": True}


def _added_tokens(
    description: Mapping[str, Any], settings: Mapping[str, Any], files: Files
) -> list[dict[str, Any]]:
    """The added tokens of all the files. One that the vocabulary lacks takes the next free id."""
    tokens = {token["content"]: token for token in description.get("added_tokens", [])}
    vocabulary = description["model"]["vocab"]
    if isinstance(vocabulary, list):  # A unigram model's pieces and their scores.
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    free = max([len(vocabulary), *(token["id"] + 1 for token in tokens.values())])

    def add(token: Mapping[str, Any]) -> None:
        nonlocal free
        text = token["content"]
        number = tokens[text]["id"] if text in tokens else vocabulary.get(text, free)
        free += number == free
        usual = {"normalized": not token.get("special")}
        flags = {flag: token.get(flag, usual.get(flag, False)) for flag in FLAGS}
        tokens[text] = {"id": number, "content": text, **flags}

    listed = settings.get("added_tokens_decoder", {})
    for number in sorted(listed, key=int):
        add(listed[number])
    for token in _unlisted(settings, files):
        if token["content"] not in tokens:
            add(token)
    if settings.get("split_special_tokens"):
        raise ValueError("split_special_tokens is not supported; set it to false")
    return list(tokens.values())


def _unlisted(settings: Mapping[str, Any], files: Files) -> Iterator[Mapping[str, Any]]:
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    special = {t["content"]: t for t in [*_named(settings).values(), *map(_special, more)]}
    if "added_tokens_decoder" not in settings:
        ids = json.loads(files.get("added_tokens.json", "{}"))
        yield from (special.get(text, {"content": text}) for text in sorted(ids, key=ids.get))
    yield from special.values()


def _llama_spaces(settings: Mapping[str, Any]) -> dict[str, object]:
    """Where a space is put before a text. The settings overrule ``tokenizer.json`` in this."""
    where = "always" if settings.get("legacy") else "first"
    if settings.get("add_prefix_space") is False:
        where = "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": where, "split": False}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * (where != "never"),
    ]
    decoder = {"type": "Sequence", "decoders": decoders}
    return {"normalizer": None, "pre_tokenizer": spaces, "decoder": decoder}
