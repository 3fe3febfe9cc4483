"""Conversations, pairs and labelled ids: which tokens count, and that none is cut."""

import json
from pathlib import Path

import numpy as np
import pytest
from charm_models.data import batches, corpus, summary, token_file
from charm_models.parallel.parallelism import Parallelism
from models.plain_gpt import mesh
from models.small_tokenizers import END, byte_fallback, byte_level

TOKENIZER = byte_level()
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["one", "a b", "two", "b"], strict=True)
]
SHAREGPT = [{"from": ["human", "gpt"][n % 2], "value": m["content"]} for n, m in enumerate(CHAT)]
PARTS = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]


def load(folder, rows, tokenizer=TOKENIZER, **options):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return corpus.load_corpus([folder / "a.jsonl"], tokenizer, tokenizer.vocab_size, **options)


def labelled(number, size):
    """Its tokens are all ``number``, and all but two count."""
    return {"input_ids": [number] * size, "labels": [-100] * 2 + [number] * (size - 2)}


@pytest.mark.parametrize("tokenizer", [TOKENIZER, byte_fallback()], ids=["level", "fallback"])
@pytest.mark.parametrize(
    ("row", "counted"),
    [
        ({"messages": CHAT}, [" a b", " b"]),
        ({"conversations": SHAREGPT}, [" a b", " b"]),
        ({"messages": PARTS}, [" a b", " b"]),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}, [" b"]),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, [" b"]),
    ],
)
def test_the_assistants_turns_count(tmp_path, tokenizer, row, counted):
    loaded = load(tmp_path, [row], tokenizer)
    assert loaded.read(0, 99)[0].tolist() == tokenizer.encode_chat(CHAT)
    marked = summary.sample(loaded, tokenizer).split("«")[1:]
    assert [part.partition("»")[0] for part in marked] == [f"{text}</s>" for text in counted]


@pytest.mark.parametrize(
    ("prompt", "shown"), [("Q:", "<s>Q:« the end</s>»"), ("Q: ", "<s>Q:« the")]
)
def test_a_completion_counts_and_is_tokenized_with_its_prompt(tmp_path, prompt, shown):
    loaded = load(tmp_path, [{"q": prompt, "a": "Q: the end"[len(prompt) :]}], field="q,a")
    assert loaded.read(0, 99)[0].tolist() == [*TOKENIZER.encode("Q: the end"), END]
    assert summary.sample(loaded, TOKENIZER).startswith(shown)


@pytest.mark.parametrize(
    ("masks", "targets"),
    [
        ({}, [5, END, 6, END, 9]),
        ({"labels": [-100, -100, -100, 6, END, -100]}, [-1, -1, 6, END, -1]),
        ({"attention_mask": [0, 1, 1, 1, 1, 0], "labels": 3}, [END, 6, END, -1, -1]),
        ({"completion_mask": [0, 0, 0, 1, 1, 1]}, [-1, -1, 6, END, 9]),
    ],
)
def test_a_row_of_ids_is_one_document_and_its_masks_hold(tmp_path, masks, targets):
    loaded = load(tmp_path, [{"input_ids": [9, 5, END, 6, END, 9], **masks}])
    assert loaded.stats.documents == 1
    assert batches.Sequences(loaded, 6, 6)[0].targets.tolist() == [*targets, -1]


def test_conversations_are_packed_whole_and_those_too_long_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(token_file, "TOKENS_AT_ONCE", 50)
    sizes = dict(enumerate(np.random.default_rng(0).integers(3, 35, 240).tolist(), 10))
    rows = [labelled(number, size) for number, size in sizes.items()]
    loaded = load(tmp_path, [*rows[:99], {"input_ids": [2] * 45}, *rows[99:]])
    fitting = {number: size for number, size in sizes.items() if size <= 32}
    (line,) = loaded.pack(32).diagnostics.lines()
    assert f"and {len(sizes) - len(fitting) - 1} more: longer than --length 32" in line
    lost = [size for size in sizes.values() if size > 32]
    assert line.endswith(
        f"({sum(lost)} tokens, {sum(lost) - 2 * len(lost)} that would count in the loss)"
    )
    assert loaded.pack(32).stats.padding < 0.1 * len(loaded)  # Filled in order, a quarter.
    found = {}
    for batch in batches.evaluation_batches(
        loaded, Parallelism(mesh(seq=1)), 64, 32, max_batches=9
    ):
        for tokens, targets, positions, segments in zip(*map(np.asarray, batch), strict=True):
            for number in set(tokens) - {0, 2}:
                mine = tokens == number
                assert positions[mine].tolist() == list(range(mine.sum()))
                assert (mine == (segments == segments[mine][0])).all()
                found[number] = found.get(number, 0) + int((targets == number).sum())
    assert found == {number: size - 2 for number, size in fitting.items()}
    with pytest.raises(ValueError, match="the longest needs --length 9"):
        load(tmp_path, [labelled(3, 9)]).pack(8)


def test_what_is_not_trained_on_is_reported(tmp_path):
    typo = [CHAT[0], CHAT[1] | {"role": "asistant"}]
    rows = [{"messages": CHAT}, {"messages": typo}, {"text": "a", "messages": CHAT}]
    found = "\n".join(load(tmp_path, rows).diagnostics.lines())
    assert "line 2: a role is unusual" in found
    assert "line 2: no token counts" in found
    assert "line 3: read 'text' and not 'messages'" in found


def test_holding_out_cuts_no_conversation(tmp_path):
    training, held_out = load(tmp_path, [labelled(n, 10) for n in range(2, 6)]).split(0.37)
    assert (training.stats.documents, training.stats.counted, len(held_out)) == (2, 16, 20)


@pytest.mark.parametrize(("version", "amount"), [(2, ""), (3, "(9 characters)")])
def test_a_cache_of_each_format_still_opens(version, amount):
    """Never write the samples anew."""
    file = token_file.TokenFile(Path(__file__).with_name(f"format_{version}.tokens").open("rb"))
    assert "".join(file.diagnostics.lines()).endswith(amount)
    file.verify()
    kept = corpus.Corpus(file, 0, file.size)
    assert kept.read(0, 9)[0].tolist() == [7, 7, 7, 7, 8, 9]
    assert kept.counted(0, 9).tolist() == [False, False, True, True, False, True]
    assert (kept.stats.documents, kept.stats.whole) == (2, 1)
