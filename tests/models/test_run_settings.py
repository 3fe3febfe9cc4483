"""What `charm-jax train` settles before it compiles: for a new run, and for one that resumes."""

import dataclasses
import datetime
import json
import shutil
import types
from pathlib import Path

import charm_models
import ml_dtypes
import numpy as np
import pytest
from charm_cli._base.errors import UsageError
from charm_cli.runtime import models
from charm_cli.train import setup
from charm_cli.train.options import TrainOptions
from charm_models import GPT, RotaryScaling, YaRN
from charm_models.hf import hub
from models.plain_gpt import LLAMA, mesh, random_weights
from models.small_tokenizers import END, GO, STOP, for_chats, save
from models.test_data_formats import as_lines
from safetensors.numpy import load_file, save_file

from models import small_templates

CONFIG = dataclasses.replace(LLAMA, vocab_size=STOP + 1, max_length=1000)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    model = GPT(CONFIG, arrays=random_weights(CONFIG))
    charm_models.save_pretrained(model, folder, for_chats(small_templates.LLAMA), dtype="bfloat16")
    return folder


@pytest.fixture
def settle(base, tmp_path):
    def settle(saved=None, sizes=(1,), **options):
        """Of chats whose answers have these ``sizes``, in tokens."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant"}]
        rows = [{"messages": [turns[0], turns[1] | {"content": "a" * n}]} for n in sizes]
        as_lines(tmp_path / "a.jsonl", rows)
        given = TrainOptions(**{"model": str(base), "data": [tmp_path / "a.jsonl"], **options})
        found = setup.set_up(given, mesh(seq=1), saved)
        if saved:
            found = found, setup.check_same_run(tmp_path, saved, found)
        return found

    return settle


@pytest.mark.parametrize(
    ("sizes", "options", "length", "left_out"),
    [
        ([9], {}, 256, 0),
        ([9, 600], {}, 640, 0),
        ([9, 1100], {}, 1000, 1),
        ([9, 1100], {"rotary_scaling": "yarn"}, 1152, 0),
        ([9, 600], {"length": 64}, 64, 1),
    ],
)
def test_the_length_holds_the_chats_as_far_as_the_model_reaches(
    settle, sizes, options, length, left_out
):
    loop = settle(sizes=sizes, **options).loop
    assert (loop.length, loop.corpus.stats.documents) == (length, len(sizes) - left_out)
    amount = f"tokens, {sizes[-1] + 1:,} that would count in the loss)"
    assert [line.endswith(amount) for line in loop.corpus.diagnostics.lines()] == [True] * left_out


def test_epochs_count_passes_over_the_packed_data(settle):
    options = {"sizes": [150] * 10, "batch": 4}
    first = settle(epochs=3, **options)
    assert (first.loop.steps, first.epochs) == (8, 3.2)
    assert settle(steps=5, **options).epochs == 2
    saved = dataclasses.replace(first.record, step=5, position=20)
    resumed, _ = settle(saved, epochs=3, **options | {"batch": 2})
    assert (resumed.loop.steps, resumed.epochs) == (10, 3)


@pytest.mark.parametrize(("steps", "warmup"), [(4, 0), (20, 4), (None, 10), (900, 10)])
def test_the_warm_up_is_at_most_a_fifth_of_the_run(settle, steps, warmup):
    assert settle(steps=steps).optimizer.warmup_steps == warmup


def test_a_resumed_run_keeps_its_length_its_date_and_its_curve(settle, monkeypatch):
    first = settle(steps=20, length=100, learning_rate=0.5)

    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date.today() + datetime.timedelta(1)

    monkeypatch.setattr(setup, "datetime", types.SimpleNamespace(date=Tomorrow))
    assert settle(length=100).record.settings["data"] != first.record.settings["data"]
    resumed, changes = settle(first.record, steps=200)
    assert (resumed.optimizer, resumed.loop.length, changes) == (first.optimizer, 100, [])
    _, changes = settle(first.record, steps=200, decay_steps=200)
    assert changes == ["decay_steps was 20 and is now 200"]


def test_a_run_of_the_last_release_goes_on_with_its_tokenizer_and_its_whole_checkpoints(settle):
    record = settle(lora_rank=2).record
    old = dataclasses.replace(
        record,
        config=dataclasses.replace(record.config, frozen_dtype="float32", lora_tokens=()),
        tokenizer=dataclasses.replace(for_chats(small_templates.GEMMA), end_tokens=(END,)),
        settings={k: v for k, v in record.settings.items() if k != "date"} | {"data_format": 2},
        base=None,
    )
    resumed, (note,) = settle(old, lora_rank=2)
    assert (resumed.record.config, resumed.record.base) == (old.config, None)
    assert resumed.record.tokenizer == for_chats(small_templates.GEMMA)
    assert "an older release began this run" in note


def test_only_the_ids_that_occur_must_be_the_models(settle, tmp_path):
    tokenizer = save(for_chats(small_templates.MISTRAL), tmp_path / "tokenizer")
    options = {"model": "tiny", "tokenizer": str(tokenizer), "vocab_size": STOP}
    assert settle(**options).record.config.vocab_size == STOP
    (tmp_path / "chat.jinja").write_text(small_templates.GEMMA)
    with pytest.raises(ValueError, match=f"line 1: token {STOP} is outside"):
        settle(chat_template=tmp_path / "chat.jinja", **options)


def test_a_chat_template_serves_bytes_and_is_refused_without_chats(settle, tmp_path):
    (path := tmp_path / "chat.jinja").write_text(small_templates.MISTRAL + "\n\n \n", "utf-16")
    corpus = settle(model="tiny", chat_template=path).loop.corpus
    assert corpus.read(0, 10)[0].tolist() == [*b"[Q]?[/Q]a", 256]
    with pytest.raises(UsageError, match="does nothing without conversations"):
        settle(chat_template=path, data=None)
    path.write_text("\n{% for m in messages %}")
    with pytest.raises(UsageError, match="line 2 is not valid Jinja"):
        settle(chat_template=path)


def test_lora_trains_the_rows_of_chat_tokens_only_where_the_base_has_not(settle, base, tmp_path):
    def tokens(folder, **options):
        return settle(model=str(folder), lora_rank=2, **options).record.config.lora_tokens

    assert (tokens(base), tokens(base, lora_token_rows=True)) == ((), (0, GO, STOP))
    copy = shutil.copytree(base, tmp_path / "copy")
    tensors = load_file(copy / "model.safetensors")
    tensors["lm_head.weight"][STOP] = tensors["lm_head.weight"][GO]
    save_file(tensors, copy / "model.safetensors")
    assert (tokens(copy), tokens(copy, lora_token_rows=False)) == ((GO, STOP), ())
    fields = json.loads((base / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(fields | {"eos_token_id": END}))
    assert tokens(copy) == (0, GO, STOP)


def test_a_base_in_bfloat16_stays_so_under_adapters(settle, base):
    assert settle(lora_rank=2).record.config.frozen_dtype == "bfloat16"
    arrays = charm_models.from_pretrained(base, lora_rank=2, lora_targets=["up"]).arrays()
    narrow = {name for name, x in arrays.items() if x.dtype == ml_dtypes.bfloat16}
    assert narrow == {name for name in random_weights(CONFIG) if not name.endswith("scale")}
    assert arrays["blocks.mlp.up.lora.lora_a"].dtype == np.float32


def test_dropout_rates_are_named_since_training_has_none(settle, base, tmp_path):
    path = shutil.copytree(base, tmp_path / "copy") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"attention_dropout": 0.1}))
    with pytest.warns(UserWarning, match="attention_dropout: training has no dropout"):
        settle(model=str(path.parent))


def test_a_dry_run_downloads_no_weights(settle, base, monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "_download", lambda _, __, patterns: asked.extend(patterns) or base)
    found = settle(model="owner/mocked", lora_rank=2, dry_run=True)
    assert found.record.config.frozen_dtype == "bfloat16"
    assert "tokenizer.json" in asked and not [name for name in asked if "safetensors" in name]
    found = settle(model="owner/mocked", lora_rank=2)
    assert found.record.base.source == f"owner/mocked@{Path(base).name}"


LLAMA_31 = dataclasses.replace(LLAMA, max_length=131_072, rotary_scaling=RotaryScaling(8.0, 8192))


@pytest.mark.parametrize("flag", ["yarn:4", "linear:4", "yarn"])
def test_a_scaling_that_reaches_less_far_than_the_models_own_is_refused(flag):
    with pytest.raises(ValueError, match=r"reaches 32,768 tokens.* a factor of at least 16"):
        models.extended(LLAMA_31, 32_768, None, flag)
    assert models.extended(LLAMA_31, 32_768, None, "yarn:32").rotary_scaling == YaRN(32, 8192)


@pytest.mark.parametrize("flag", ["yarn:4:32768", "yarn::32768"])
def test_yarn_counts_from_a_stated_length(flag):
    config = models.extended(dataclasses.replace(LLAMA, max_length=40_960), 131_072, None, flag)
    assert (config.rotary_scaling, config.max_length) == (YaRN(4, 32_768), 131_072)
