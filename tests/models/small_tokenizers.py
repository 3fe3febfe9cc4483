"""Tokenizers of the two usual kinds, with a few hundred tokens each."""

import json

from charm_models import Tokenizer, load_tokenizer
from charm_models.tokenizer.settings import completed

START, END = 0, 1
GO, STOP = 264, 265  # Of `for_chats`.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | trim }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
LLAMAS = {"tokenizer_class": "LlamaTokenizerFast", "unk_token": "<s>"}
# Files beside tokenizer.json, a text, and the tokens that transformers gives for it.
TOKENIZER_FILES = {
    "added_tokens_decoder": (
        {"tokenizer_config": {"added_tokens_decoder": {"264": {"content": "<a>", "lstrip": True}}}},
        "b <a>",
        ["b", "<a>"],
    ),
    "a named token": ({"tokenizer_config": {"image_token": "<a>"}}, "<a>b", ["<a>", "b"]),
    "extra tokens": ({"tokenizer_config": {"extra_special_tokens": ["<a>"]}}, "<a>", ["<a>"]),
    "the map": ({"special_tokens_map": {"pad_token": "<a>"}}, "<a>", ["<a>"]),
    "added_tokens.json": ({"added_tokens": {"<b>": 265, "<a>": 264}}, "<a><b>", ["<a>", "<b>"]),
    "a space only first": ({"tokenizer_config": LLAMAS}, "a</s>b", ["▁a", "</s>", "b"]),
    "legacy": ({"tokenizer_config": LLAMAS | {"legacy": True}}, " a</s>b", ["▁a", "</s>", "▁b"]),
    "no space": ({"tokenizer_config": LLAMAS | {"add_prefix_space": False}}, "a", ["a"]),
    "GPT-2's words": (
        {
            "tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
            "tokenizer": {"normalizer": {"type": "Lowercase"}},
        },
        "theA",
        ["Ġthe", "A"],
    ),
}


def byte_level(template=TEMPLATE):
    """As GPT-2's."""
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    merges = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["Ġ", "th"], ["Ċ", "Ċ"], ["ĊĊ", "Ċ"]]
    part = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return _tokenizer(alphabet, merges, template, pre_tokenizer=part, decoder=part)


def byte_fallback(template=TEMPLATE):
    """As Llama 2's: it puts ▁ before a text, and spells what it doesn't know in bytes."""
    alphabet = [*(f"<0x{n:02X}>" for n in range(256)), "▁", *map(chr, range(33, 127))]
    merges = [["▁", "a"], ["▁", "b"], ["▁a", "▁b"], ["t", "h"], ["▁", "▁"]]
    normalizers = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return _tokenizer(
        alphabet,
        merges,
        template,
        normalizer={"type": "Sequence", "normalizers": normalizers},
        decoder={"type": "Sequence", "decoders": decoders},
    )


def with_files(tokenizer, folder, /, **files):
    """As it is loaded from a folder that has these JSON files too, merged into its own."""
    save(tokenizer, folder)
    for stem, body in files.items():
        name = f"{stem}.json"
        (folder / name).write_text(json.dumps(json.loads(tokenizer.files.get(name, "{}")) | body))
    return load_tokenizer(folder)


def of_case(files, folder):
    """The tokenizer of one of `TOKENIZER_FILES`."""
    is_llama = LLAMAS.items() <= files.get("tokenizer_config", {}).items()
    return with_files(byte_fallback() if is_llama else byte_level(), folder, **files)


def for_chats(template):
    """A base model's: it has the tokens of `small_templates`, and only ``</s>`` ends a text."""
    special = ["<go>", "<stop>"]
    tokenizer = byte_level(template)
    settings = json.loads(tokenizer.files["tokenizer_config.json"])
    files = {
        **tokenizer.files,
        "tokenizer_config.json": json.dumps(settings | {"additional_special_tokens": special}),
    }
    return Tokenizer(files | {"tokenizer.json": completed(files, "llama")}, (END,)).with_turn_end()


def save(tokenizer, folder):
    folder.mkdir(exist_ok=True)
    for name, text in tokenizer.files.items():
        (folder / name).write_text(text)
    return folder


def _tokenizer(alphabet, merges, template, **parts):
    words = ["<s>", "</s>", *alphabet, *map("".join, merges)]
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    single = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    description = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": words[n], "special": True, **plain} for n in (0, 1)],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "byte_fallback": "<0x00>" in words,
            "vocab": {word: n for n, word in enumerate(words)},
            "merges": merges,
        },
        **parts,
    }
    settings = {
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "chat_template": template,
    }
    files = {"tokenizer.json": description, "tokenizer_config.json": settings}
    return Tokenizer({name: json.dumps(body) for name, body in files.items()}, (END,))
