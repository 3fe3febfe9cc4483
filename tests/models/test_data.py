import bz2
import gzip
import io
import lzma
import sys
import tracemalloc

import fsspec
import numpy as np
import pytest
from charm_models import Tokenizer
from charm_models.data import batches, corpus, readers, text_io
from charm_models.parallel.batch import abstract_batch
from charm_models.parallel.parallelism import Parallelism
from models.plain_gpt import mesh

TEXT = "A naïve line.\n\nΩ and 🙂 follow.\n"
LINES = '{"text": "one\\ntwo"}\n{"id": 2, "text": "thrée"}\n'
SAVED = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines at the end": lambda text: f"{text}\n  \n".encode(),
    "no last line break": lambda text: text.rstrip().encode(),
}
PACKED = {".gz": gzip.compress, ".bz2": bz2.compress, ".XZ": lzma.compress}


def load(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return corpus.load_corpus([folder / name], Tokenizer(), 257, **options)


def documents(loaded):
    tokens, starts = loaded.read(0, len(loaded))
    return [part.tolist() for part in np.split(tokens, np.flatnonzero(starts)[1:])]


def encoded(*texts):
    return [[*text.encode(), 256] for text in texts]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_read_the_same_however_they_are_saved(tmp_path, save):
    assert documents(load(tmp_path, "a.txt", save(TEXT))) == encoded(TEXT)
    assert documents(load(tmp_path, "a.jsonl", save(LINES))) == encoded("one\ntwo", "thrée")


@pytest.mark.parametrize("suffix", [*PACKED, ".zst"])
def test_a_compressed_file_is_unpacked_by_its_suffix_and_refused_without_it(tmp_path, suffix):
    if suffix in PACKED:
        packed = PACKED[suffix](LINES.encode("utf-16"))
    else:
        with fsspec.open(tmp_path / "made", "wb", compression="zstd") as file:
            file.write(LINES.encode())
        packed = (tmp_path / "made").read_bytes()
    assert documents(load(tmp_path, f"a.jsonl{suffix}", packed)) == encoded("one\ntwo", "thrée")
    with pytest.raises(ValueError, match=r"a\.jsonl is compressed; unpack it, or end its name"):
        load(tmp_path, "a.jsonl", packed)


def test_json_lines_skip_blanks_and_take_another_field(tmp_path):
    content = '\n{"body": "a"}\n  \n\ufeff{"body": ""}\n{"body": [1, 2]}\n{"body": "b"}'
    loaded = load(tmp_path, "a.jsonl", content, field="body")
    assert documents(loaded) == [[97, 256], [1, 2], [98, 256]]


def test_a_table_of_one_column_needs_no_quotes(tmp_path):
    loaded = load(tmp_path, "a.csv", 'text\none, two\n"3; ""4"""\n')
    assert documents(loaded) == encoded("one, two", '3; "4"')


def test_a_long_text_is_one_document(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "PIECE", 7)
    text = TEXT * 3 + "x" * 30 + "\n"
    loaded = load(tmp_path, "a.txt", text.replace("\n", "\r\n"))
    assert documents(loaded) == encoded(text)
    assert not loaded.packed


def test_folders_are_read_in_order_without_hidden_files(tmp_path):
    (tmp_path / "b").mkdir()
    for name in ("c.txt", "b/x.md", "a", ".DS_Store"):
        (tmp_path / name).write_text(name)
    assert documents(corpus.load_corpus([tmp_path], Tokenizer(), 257)) == encoded(
        "a\n", "b/x.md\n", "c.txt\n"
    )


def test_token_arrays_are_taken_as_they_are(tmp_path):
    assert documents(load(tmp_path, "a.npy", npy(np.arange(5, dtype=">u2")))) == [[0, 1, 2, 3, 4]]
    rows = gzip.compress(npy(np.array([[1, 2], [3, 4]])))
    assert documents(load(tmp_path, "a.npy.gz", rows)) == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "a.txt is empty"),
        ("a.txt", "\ufeff \r\n", "a.txt is empty"),
        ("a.txt", "ok\nok\ncafé\n".encode("cp1252"), "a.txt, line 3: not valid UTF-8"),
        ("a.bin", np.arange(300, dtype=np.uint16).tobytes(), "a.bin: binary.*--token-dtype"),
        ("a", np.arange(200, 300, dtype=np.uint16).tobytes(), "a: binary.*--token-dtype"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        ("notes", '{"a": 1} is JSON.', "no field .*If it is not json, give --format text"),
        ("a.parquet", "text", "a.parquet is damaged"),
        ("a.arrow", b"\xff\xff\xff\xff\x99", "a.arrow is damaged"),
        ("a.zst", b"\x28\xb5\x2f\xfd" + b"\xff" * 20, "a.zst is damaged"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,b\n', "a.csv, line 3: not valid CSV"),
        ("a.csv", "1,no header\n2,b\n", "line 1: no column to read in '1,no header'"),
        ("a.csv", "A title\n\nid,text\n1,a\n2,b,c\n", "line 5: 3 cells under a header of 2"),
        ("a.txt.gz", TEXT, "a.txt.gz is damaged .* check its suffix"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": "[-100, 2]"}', "'labels' is the text"),
        ("a.jsonl", LINES + '{"a":' * 5000 + "1" + "}" * 5000, "line 3: .*nested over 100 deep"),
        ("a.jsonl", '{"text": "a", "b":' + "[" * 100 + "]" * 100 + "}", "nested over 100 deep"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [2, -100]}', "not shifted"),
        ("a.jsonl", '{"input_ids": [1, 2], "attention_mask": [1]}', "no list of 2 numbers"),
        ("a.jsonl", '{"input_ids": [1, 2], "attention_mask": [1, 2]}', "more than 0 and 1"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1, -100]}', "empty; .*no token counts"),
        ("a.jsonl", '{"messages": [{"content": "a"}]}', "line 1: message 1 has no role"),
        ("a.jsonl", '{"messages": [{"role": "a", "content": ""}]}', "need a chat template"),
        ("a.txt.gz", gzip.compress(TEXT.encode() * 9)[:-12], "a.txt.gz is damaged or cut short"),
        ("a.jsonl", LINES + '\n{"text": "cut', "a.jsonl, line 4: not valid JSON"),
        ("a.jsonl", LINES + '{"body": "x"}', "a.jsonl, line 3: no field 'text'.*; it has 'body'"),
        ("a.jsonl", b'{"text": [' + b"1" * 5000 + b"]}", "line 1: .*a number is too long"),
        ("a.jsonl", '{"text": null}', "line 1: 'text' is null"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: 'text' has half of a surrogate pair"),
        ("a.jsonl", '{"text": [1, -100]}', "line 1: token -100 is outside"),
        ("a.json", '[{"text": "x"}, 3]', "item 2: not a JSON object"),
        ("a.npy", npy(np.array([[1, 2], [3, 257]])), "a.npy, row 1: token 257 is outside"),
        ("a.npy", npy(np.ones(4)), "holds float64"),
        ("a.npy", npy(np.arange(9))[:-3], "cut short"),
        ("a.npy", npy(np.arange(9)) * 2, "goes on after its array"),
        ("a.npy", "1 2 3", "a.npy is not a NumPy array"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and value.isprintable() else "",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "line"),
    [("a.txt", "some words\n"), ("a.txt", "\n"), ("a.jsonl", '{"text": "%s"}\n' % ("a" * 9999))],
    ids=["text", "blank lines", "JSON Lines"],
)
def test_memory_does_not_grow_with_the_corpus(tmp_path, name, line):
    def peak(megabytes):
        (tmp_path / name).write_text(line * (megabytes * 10**6 // len(line)) + '{"text": "a"}')
        tracemalloc.start()
        loaded = corpus.load_corpus([tmp_path / name], Tokenizer(), 257)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(loaded) > megabytes * 980_000
        return used

    assert peak(8) < 1.2 * peak(3)


def test_the_cache_is_reused_until_a_file_changes(tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    first = load(tmp_path, "a.txt", "one", cache_dir=cache)
    with monkeypatch.context() as patch:
        patch.setattr(readers, "read_documents", None)
        again = corpus.load_corpus([tmp_path / "a.txt"], Tokenizer(), 257, cache_dir=cache)
    assert again.fingerprint == first.fingerprint
    assert documents(load(tmp_path, "a.txt", "other", cache_dir=cache)) == encoded("other\n")


@pytest.mark.parametrize("place", [slice(9000, 13096), slice(-40, -30), slice(-3, None)])
def test_a_damaged_cache_is_rebuilt(tmp_path, place):
    load(tmp_path, "a.txt", TEXT * 200, cache_dir=tmp_path / "cache")
    (path,) = (tmp_path / "cache").iterdir()
    data = bytearray(whole := path.read_bytes())
    data[place] = b"\1" * len(data[place])
    path.write_bytes(data)
    again = corpus.load_corpus([tmp_path / "a.txt"], Tokenizer(), 257, cache_dir=path.parent)
    assert again.diagnostics.lines() == [f"{path}: the cache was damaged, and is rebuilt"]
    assert path.read_bytes() == whole


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_io, "MAX_LINE", 25)
    with pytest.raises(ValueError, match="line 2: over 25 characters"):
        load(tmp_path, "a.jsonl", LINES)


def test_labels_are_shifted_before_the_zigzag():
    parallel = Parallelism(mesh(seq=2))
    row = batches.example(np.arange(1, 9), np.arange(8) == 0, 8)
    batch = batches.to_devices({0: row}, abstract_batch(parallel, 1, 8), parallel)
    shards = [shard.data[0].tolist() for shard in batch.targets.addressable_shards]
    assert shards == [[2, 3, 8, -1], [4, 5, 6, 7]]
    assert batch.positions[0].tolist() == [0, 1, 6, 0, 2, 3, 4, 5]  # The 0 is padding's.


def test_packed_documents_neither_see_nor_predict_each_other(tmp_path):
    loaded = load(tmp_path, "a.jsonl", '{"text": [1, 2, 3]}\n{"text": [4, 5]}\n{"text": [6, 7, 8]}')
    first, second = (batches.Sequences(loaded, 6, 6)[index] for index in range(2))
    assert first.tokens.tolist() == [1, 2, 3, 4, 5, 6]
    assert first.targets.tolist() == [2, 3, -1, 5, -1, 7]
    assert first.positions.tolist() == [0, 1, 2, 0, 1, 0]
    assert first.segments.tolist() == [1, 1, 1, 2, 2, 3]
    assert second.targets.tolist() == [8, -1, -1, -1, -1, -1]


@pytest.mark.parametrize("grain", [True, False])
def test_shuffling_is_seeded_resumable_and_the_same_on_any_mesh(tmp_path, monkeypatch, grain):
    if not grain:
        monkeypatch.setitem(sys.modules, "grain", None)
    loaded = load(tmp_path, "a.npy", npy(np.arange(12 * 8 + 1)))

    def first_tokens(count, size=4, seed=0, position=0, **sizes):
        parallel = Parallelism(mesh(**sizes or {"seq": 1}))
        source = batches.training_batches(loaded, parallel, size, 8, seed, position)
        return [int(row[0]) for _ in range(count) for row in np.asarray(next(source).tokens)]

    order = first_tokens(6)
    assert sorted(order[:12]) == sorted(order[12:]) == list(range(0, 96, 8))
    assert order[:12] != order[12:] != sorted(order[12:])
    assert first_tokens(6, data=2, seq=2, tensor=2) == order
    assert first_tokens(3, size=5, position=8) == order[8:23]
    assert first_tokens(6, seed=1) != order


def test_held_out_tokens_are_never_trained_on(tmp_path):
    training, held_out = load(tmp_path, "a.npy", npy(np.arange(100))).split(0.1)
    assert batches.Sequences(training, 64, 64)[1].targets.max() == 89
    seen = list(batches.evaluation_batches(held_out, Parallelism(mesh(seq=1)), 4, 2, max_batches=9))
    targets = np.concatenate([batch.targets for batch in seen]).ravel()
    assert targets[targets >= 0].tolist() == list(range(91, 100))


def test_bytes_decode_across_tokens():
    tokens = Tokenizer().encode("é🙂")
    assert list(Tokenizer().decode_stream([*tokens, 256])) == ["é", "🙂"]
