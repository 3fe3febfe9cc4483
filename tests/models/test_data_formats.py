"""One corpus in every format, and which files of a folder are data."""

import csv
import gzip
import json
import os
import threading

import numpy as np
import pyarrow as pa
import pytest
from charm_models.data import corpus, long_text, readers
from models.small_tokenizers import END, START, byte_fallback, byte_level
from pyarrow import feather, parquet

TOKENIZER = byte_level()
TEXTS = ['A "naïve", line;\n\nand\tmore\n', "007\n", "[1, 2]\n", "Ω 🙂\n"]
IDS = [[*TOKENIZER.encode(text), END] for text in TEXTS]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
ID_ROWS = [{"input_ids": ids} for ids in IDS]


def load(*paths, tokenizer=TOKENIZER, **options):
    return corpus.load_corpus(paths, tokenizer, tokenizer.vocab_size, **options)


def documents(loaded):
    tokens, starts = loaded.read(0, len(loaded))
    return [part.tolist() for part in np.split(tokens, np.flatnonzero(starts)[1:])]


def as_lines(path, rows=ROWS, **options):
    path.write_text("".join(json.dumps(row, **options) + "\n" for row in rows))


def as_csv(path, rows=ROWS, **options):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)


def as_titled(path, title, rows=ROWS, **options):
    as_csv(path, rows, **options)
    path.write_bytes(title.encode() + path.read_bytes().removeprefix(b"\xef\xbb\xbf"))


def as_parquet(path, rows=ROWS):
    parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=3)


def as_stream(path):
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 3)


def as_texts(path):
    path.mkdir()
    for n, text in enumerate(TEXTS):
        (path / f"{n}.txt").write_text(text, "utf-8")


def as_pipe(path):
    as_parquet(source := path.with_name("source"))
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[source.read_bytes()], daemon=True).start()


def as_padded(path):
    padded = [ids + [END] * (40 - len(ids)) for ids in IDS]
    np.save(path, np.asfortranarray(padded))


WRITERS = {
    "a.jsonl": as_lines,
    "part-00000": as_lines,
    "indented.json": lambda path: as_lines(path, indent=2),
    "array.json": lambda path: path.write_text(json.dumps(ROWS, indent=1)),
    "a.csv": as_csv,
    "semicolons.csv": lambda path: as_csv(path, delimiter=";"),
    "titled.csv": lambda path: as_titled(path, "Some text, and more;;\r\n\r\n", delimiter=";"),
    "excel.csv": lambda path: as_titled(path, "sep=;\r\n", delimiter=";"),
    "excel, one column.csv": lambda path: as_titled(
        path, "sep=|\r\n", [{"text": text} for text in TEXTS], delimiter="|"
    ),
    "a.tsv": lambda path: as_csv(path, delimiter="\t"),
    "typed.csv": lambda path: path.write_text(
        "ID, Text\n" + "".join('1, "{}"\n'.format(text.replace('"', '""')) for text in TEXTS),
        "utf-8",
    ),
    "table.txt": as_csv,
    "a.parquet": as_parquet,
    "a.parquet.gz": lambda path: (
        as_parquet(path),
        path.write_bytes(gzip.compress(path.read_bytes())),
    ),
    "pipe": as_pipe,
    "file.arrow": lambda path: feather.write_feather(pa.Table.from_pylist(ROWS), path),
    "stream.arrow": as_stream,
    "folder": as_texts,
    "ids.jsonl": lambda path: as_lines(path, ID_ROWS),
    "ids.csv": lambda path: as_csv(path, [{"n": 0, **row} for row in ID_ROWS]),
    "ids alone.csv": lambda path: as_csv(path, ID_ROWS),
    "ids.parquet": lambda path: as_parquet(path, ID_ROWS),
    "flat.npy": lambda path: np.save(path, np.concatenate(IDS)),
    "padded.npy": as_padded,
    "a.bin": lambda path: np.concatenate(IDS).astype("<u2").tofile(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_tokens(tmp_path, name):
    WRITERS[name](tmp_path / name)
    loaded = load(tmp_path / name, token_dtype="uint16" if name == "a.bin" else None)
    assert documents(loaded) == IDS
    assert loaded.stats.counted == sum(map(len, IDS)) - len(IDS)
    if name != "padded.npy":  # Whose rows are packed whole.
        as_lines(tmp_path / "plain.jsonl")
        assert loaded.pack(16).fingerprint == load(tmp_path / "plain.jsonl").fingerprint


def test_raw_tokens_of_another_width_are_refused(tmp_path):
    np.concatenate(IDS).astype("<u4").tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="a wider --token-dtype"):
        load(tmp_path / "a.bin", token_dtype="uint16")


def test_a_stated_format_wins(tmp_path):
    as_lines(path := tmp_path / "a.json")
    assert documents(load(path, format="text")) == [[*TOKENIZER.encode(path.read_text()), END]]


def test_a_dataset_is_read_without_its_metadata_and_its_splits_are_kept_apart(tmp_path):
    (tmp_path / "data").mkdir()
    as_parquet(tmp_path / "data/train-00000-of-00001.parquet")
    for name in ("README.md", "LICENSE", "dataset_info.json", "loader.py"):
        (tmp_path / name).write_text("about")
    loaded = load(tmp_path)
    assert documents(loaded) == IDS
    assert "LICENSE and 3 more: not data" in loaded.diagnostics.lines()[0]
    as_parquet(tmp_path / "data/test-00000-of-00001.parquet", ROWS[:1])
    with pytest.raises(ValueError, match="training and held-out files are together"):
        load(tmp_path)
    assert documents(load(tmp_path / "**/train-*")) == IDS
    assert "are together" in load(tmp_path / "data/*").diagnostics.lines()[0]


def test_a_file_is_read_once_however_it_is_reached(tmp_path):
    as_texts(tmp_path / "a")
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "a/loop").symlink_to("..")
    (tmp_path / "z.txt").symlink_to("a/1.txt")
    assert documents(load(tmp_path, tmp_path / "a/0.txt")) == IDS


@pytest.mark.parametrize("text", ["<s>a b</s>", "<s>a b</s>\n", "a b</s>", "<s>a b"])
def test_special_tokens_stand_once(tmp_path, text):
    as_lines(tmp_path / "a.jsonl", [{"text": text}, {"text": text.replace("a b", "a b" * 30_000)}])
    expected = [[*TOKENIZER.encode("a b" * n), END] for n in (1, 30_000)]
    assert documents(load(tmp_path / "a.jsonl")) == expected
    assert expected[0].count(START) == 1


@pytest.mark.parametrize("tokenizer", [byte_level(), byte_fallback()], ids=["level", "fallback"])
@pytest.mark.parametrize("piece", [7, 19, 64])
def test_text_read_in_pieces_has_the_tokens_of_the_whole(tmp_path, monkeypatch, tokenizer, piece):
    monkeypatch.setattr(readers, "PIECE", piece)
    monkeypatch.setattr(long_text, "OVERLAP", 16)
    text = "a b " * 99 + "\n" * 301 + "the ภาษาไทย</s>" * 20 + " " * 203 + "thethe" * 50 + "\n"
    (tmp_path / "a.txt").write_text(text, "utf-8")
    loaded = load(tmp_path / "a.txt", tokenizer=tokenizer)
    assert documents(loaded) == [[*tokenizer.encode(text), END]]
