"""The trainer's choice of layout, which must change nothing but the speed."""

import json

import numpy as np
import pytest
from charm_cli.main import run
from charm_models.data.corpus import Corpus
from charm_models.data.documents import Diagnostics
from charm_models.data.token_file import TokenFile
from charm_models.model.config import ModelConfig, preset
from charm_models.parallel.parallelism import Parallelism
from charm_models.training.layout_choice import choose_layout
from charm_models.training.loop import LoopConfig
from models.commands import SMALL, lines, words
from models.plain_gpt import mesh


def corpus(lengths):
    stored = np.zeros(sum(lengths), np.int64)
    stored[np.cumsum(lengths) - lengths] = 1
    return Corpus(TokenFile.temporary(np.array_split(stored, 7), Diagnostics()), 0, len(stored))


def test_lengths_are_read_across_blocks(monkeypatch):
    monkeypatch.setattr("charm_models.data.token_file.TOKENS_AT_ONCE", 1)
    assert corpus([30, 2, 5]).file.longest == 30
    found = corpus([3, 9, 11])
    assert found.file.longest == 11
    assert found.sample_lengths(10).tolist() == [3, 7, 2, 8, 3]


@pytest.mark.parametrize(
    ("lengths", "held_out", "layout", "window"),
    [
        ([200_000], None, "zigzag", None),
        ([300, 2000] * 50, None, "contiguous", 1999),
        ([300, 2000] * 50, [10, 2500], "contiguous", 2499),
        ([300, 2000, 40_000] * 5, None, "snake", None),
    ],
)
def test_the_layout_suits_the_corpus(lengths, held_out, layout, window):
    loop = LoopConfig(
        corpus(lengths), 1, batch=1, length=65536, held_out=held_out and corpus(held_out)
    )
    parallel, _ = choose_layout(preset("tiny", loop.length), Parallelism(mesh(seq=8)), loop)
    assert (parallel.layout, parallel.packed_window) == (layout, window)


def test_layers_of_linear_attention_weigh_against_a_snake():
    loop = LoopConfig(corpus([300, 2000, 40_000] * 5), 1, batch=1, length=65536)

    sizes = {"heads": 16, "kv_heads": 4, "head_dim": 256, "linear_heads": 32}

    def chosen(linear):
        types = ("linear_attention",) * linear + ("attention",) * (8 - linear)
        config = ModelConfig(layers=8, layer_types=types, linear_key_heads=16, **sizes)
        return choose_layout(config, Parallelism(mesh(seq=8), "bfloat16"), loop)[0].layout

    assert (chosen(1), chosen(6)) == ("snake", "contiguous")


@pytest.mark.slow
def test_a_run_goes_on_along_its_curve_in_another_layout(tmp_path, capsys):
    texts = ("abcdefghij"[: 1 + 7 * i % 10] * 9 for i in range(200))
    (tmp_path / "d.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))
    train = words(f"train {SMALL} --batch 1 --length 1024 --decay-steps 3 --mesh seq=2 --data")
    train.append(str(tmp_path / "d.jsonl"))
    assert run([*train, *words("--layout snake --steps 3 --metrics", tmp_path / "whole")]) == 0
    saving = words("--checkpoint-dir", tmp_path / "run", "--metrics", tmp_path / "resumed")
    assert run([*train, *saving, *words("--layout zigzag --steps 1")]) == 0
    capsys.readouterr()
    assert run([*train, *saving, *words("--layout contiguous --steps 3")]) == 0
    assert "contiguous order" in capsys.readouterr().err
    for name in ("loss", "gradient_norm"):
        whole, resumed = ([x[name] for x in lines(tmp_path / f)] for f in ("whole", "resumed"))
        np.testing.assert_allclose(resumed, whole, rtol=1e-5)
