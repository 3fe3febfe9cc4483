import json
import shutil

import charm_models
import jax
import numpy as np
import pytest
from charm_cli.main import run
from charm_cli.train.options import read_options
from charm_models.training import checkpoints
from models.commands import SMALL, lines, losses, words

TRAIN = f"train {SMALL} --steps 6 --warmup-steps 2 --holdout 0.001 --eval-every 4"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    outputs = "--checkpoint-dir", folder / "run", "--metrics", folder / "m.jsonl"
    flags = "--mesh seq=1 --checkpoint-every 2 --keep 2 --export", folder / "export"
    assert run(words(TRAIN, *flags, *outputs)) == 0
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_writes_metrics_checkpoints_and_an_export(finished):
    found = lines(finished / "m.jsonl")
    assert losses(finished / "m.jsonl")[-1] < found[0]["loss"]
    assert [line["step"] for line in found if "eval_loss" in line] == [4, 6]
    assert found[-1]["eval_loss"] == pytest.approx(found[-1]["loss"], abs=0.2)
    matrices = 16 * (4 * 8 + 3 * 16 + 257)
    ratio = found[-1]["flops_per_second"] / found[-1]["tokens_per_second"]
    assert ratio == pytest.approx(6 * matrices + 6 * 16 * 8)
    assert checkpoints.steps(finished / "run") == [6, 4]
    saved, exported = (charm_models.from_pretrained(finished / name) for name in ("run", "export"))
    jax.tree.map(np.testing.assert_array_equal, saved.arrays(), exported.arrays())


def test_a_damaged_run_resumes_from_the_step_before_on_another_mesh_and_remat_policy(
    finished, copy, capsys
):
    shutil.rmtree(copy / "run/6/mu")
    flags = "--mesh data=2,tensor=2 --tensor-mode barrier --accumulate 2 --checkpoint-dir"
    leanest = "--remat-policy recompute_attention"
    assert run(words(TRAIN, leanest, flags, copy / "run", "--metrics", copy / "m.jsonl")) == 0
    messages = capsys.readouterr().err
    assert "warning: a checkpoint" in messages
    assert "resuming from step 4" in messages and "policy recompute_attention" in messages
    np.testing.assert_allclose(losses(copy / "m.jsonl"), losses(finished / "m.jsonl"), atol=1e-5)
    held_out = (lines(folder / "m.jsonl")[-1]["eval_loss"] for folder in (copy, finished))
    assert next(held_out) == pytest.approx(next(held_out), abs=1e-5)
    assert (copy / "run/6/mu").is_dir()
    assert (copy / "run/damaged-6-1.kept/weights").is_dir()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layers 2", "a different model (layers was 1 and is now 2)"),
        ("--seed 1", "a run with --seed 0"),
        ("--holdout 0.5", "a run with other --data"),
    ],
)
def test_another_run_never_touches_the_checkpoints(copy, capsys, flags, message):
    before = contents(copy)
    outputs = "--checkpoint-dir", copy / "run", "--metrics", copy / "m.jsonl"
    assert run(words(TRAIN, "--steps 9 --mesh seq=1", flags, *outputs)) == 2
    assert message in capsys.readouterr().err
    assert contents(copy) == before


def test_fine_tuning_starts_from_the_weights_given_and_keeps_the_old_log(copy, capsys):
    flags = (
        "train --steps 1 --batch 4 --length 16 --mesh seq=1 --json --checkpoint-dir",
        copy / "new",
    )
    old = losses(copy / "m.jsonl")
    assert run(words(*flags, "--model", copy / "export", "--metrics", copy / "m.jsonl")) == 0
    assert json.loads(capsys.readouterr().out)["loss"] < old[0] - 0.05
    assert (len(losses(copy / "m.jsonl")), losses(copy / "m.1.jsonl")) == (1, old)
    assert run(words(*flags, SMALL)) == 2
    assert "it began from --model" in capsys.readouterr().err


def test_a_step_that_is_not_finite_leaves_the_checkpoints_whole(copy, capsys):
    before = contents(copy / "run")
    flags = "--steps 9 --mesh seq=1 --learning-rate 1e30 --checkpoint-every 1 --checkpoint-dir"
    assert run(words(TRAIN, flags, copy / "run")) == 1
    assert "at step 7; the checkpoint of step 6 is saved" in capsys.readouterr().err
    assert contents(copy / "run") == before


def test_generate_reads_a_checkpoint_or_an_export(finished, capsys):
    flags = "generate --prompt é --max-new-tokens 5 --temperature 0.5 --model"
    assert run(words(flags, finished / "run", "--json")) == 0
    result = json.loads(capsys.readouterr().out)
    assert len(result["tokens"]) == 5
    assert run(words(flags, finished / "export")) == 0
    assert capsys.readouterr().out == f"é{result['text']}\n"


@pytest.mark.parametrize(("terminal", "shown"), [(True, "\\x1bc"), (False, "\x1bc")])
def test_only_a_terminal_gets_escape_codes_spelled_out(
    finished, capsys, monkeypatch, terminal, shown
):
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    monkeypatch.setattr(charm_models, "generate", lambda *_, **__: iter(b"\x1bc"))
    assert run(words("generate --prompt \x1bc --model", finished / "export")) == 0
    assert capsys.readouterr().out == f"{shown}{shown}\n"


def test_a_dry_run_describes_the_run_and_writes_nothing(tmp_path, capsys):
    flags = "--mesh seq=2 --schedule ring --dry-run --json --checkpoint-dir", tmp_path / "run"
    assert run(words(TRAIN, *flags, "--metrics", tmp_path / "m.jsonl")) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["parameters"] == 16 * (4 * 8 + 3 * 16 + 257 + 3)
    assert (facts["schedule"], facts["groups"]) == ("ring", 2)
    assert facts["state_bytes_per_device"] == pytest.approx(12 * facts["parameters"] / 2, rel=0.05)
    assert facts["memory_bytes_per_device"] > facts["state_bytes_per_device"]
    assert (facts["length"], facts["steps"]) == (16, 6)
    assert facts["epochs"] == pytest.approx(6 * 4 * 16 / facts["corpus_tokens"], rel=1e-3)
    assert not list(tmp_path.iterdir())


def test_options_come_from_a_file_and_flags_win(tmp_path, capsys):
    path = tmp_path / "run.toml"
    text = 'data = "absent.txt"\r\nbatch = 3\r\nlearning-rate = 1\r\n[mesh]\r\ndata = 2\r\n'
    path.write_bytes(text.encode("utf-16"))
    data = [tmp_path / "absent.txt"]
    assert read_options(path) == {"data": data, "batch": 3, "learning_rate": 1, "mesh": "data=2"}
    assert run(words("train --config", path)) == 2
    assert "a batch of 3 does not divide over 2" in capsys.readouterr().err
    assert run(words("train --batch 4 --config", path)) == 2
    assert f"{data[0]} does not exist" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data absent.txt", "absent.txt does not exist"),
        ("train --data empty.txt", "empty.txt is empty"),
        ("train --data a.txt --field body", "--field does nothing without JSON Lines"),
        ("train --data . --checkpoint-dir run", "would become part of"),
        ("train --data *.jsonl --metrics m.jsonl", "would become part of"),
        ("train --data a.txt --token-dtype uint16", "--token-dtype does nothing without"),
        ("train --export out --metrics out/m.jsonl", "--export out would hold --metrics"),
        ("train --export gs://bucket/out", "--export takes no URL"),
        ("train --checkpoint-dir ftp://host/run", "Orbax can't keep checkpoints at"),
        ("train --metrics a.txt", "exists and holds something else"),
        ("train --checkpoint-dir a.txt", "is not a folder"),
        ("train --export .", "is not empty"),
        ("train --schedule rign", "unknown schedule 'rign'"),
        ("train --implementation cuda", "--implementation cuda is unknown"),
        ("train --implementation pallas --dtype bfloat16", "Hopper"),
        ("train --mesh seq=8 --group-size 3", "8 devices along seq; choose from 1, 2, 4, 8"),
        ("train --mesh seq=2,model=4", "can't use 'model=4'; give each of data, seq, tensor"),
        ("train --mesh tensor=2 --tensor-mode fast", "--tensor-mode fast is unknown"),
        ("train --mesh tensor=2 --tensor-mode switch --switch-entries 0", "entries is 0"),
        ("train --mesh tensor=2 --partial-dtype int8", "can't send partial sums in int8"),
        ("train --partial-dtype float32", "does nothing without a tensor axis"),
        ("train --tensor-mode switch", "does nothing without a tensor axis"),
        ("train --checkpoint-every 5", "does nothing without --checkpoint-dir"),
        ("train --accumulate 3", "use a batch of 9"),
        ("train --learning-rate inf", "learning_rate is inf"),
        ("train --vocab-size 100", "is outside the model's 0 to 99"),
        ("train --steps 5 --epochs 1", "both end the run"),
        ("train --epochs 0", "is no number of passes"),
        ("train --lora-alpha 8", "does nothing without --lora-rank"),
        ("train --lora-rank 2 --lora-alpha 0", "lora_alpha is 0"),
        ("train --lora-rank 2 --lora-targets q_proj,c_attn", "list some of query, key"),
        ("train --lora-rank 2 --adapter-only", "does nothing without --export"),
        ("train --chat-template a.txt", "a.txt: it is no Jinja template"),
        ("train --base .", "needs no base"),
        ("train --model ./absent", "./absent is not a folder"),
        ("train --config typo.toml", "unknown option 'step'; did you mean steps?"),
        ("train --config kind.toml", "steps is 1.5; give a whole number"),
        ("train --config a.txt", "not valid TOML"),
        ("generate", "give --model"),
        ("generate --model .", "has no config.json"),
        ("generate --model . --top-k 3", "do nothing at temperature 0"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_compiles(
    tmp_path, monkeypatch, capsys, caplog, command, message
):
    monkeypatch.chdir(tmp_path)
    files = {"a.txt": "a b", "empty.txt": "", "typo.toml": "step = 1", "kind.toml": "steps = 1.5"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with jax.log_compiles():
        assert run(command.split()) == 2
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "Finished" not in line)
    assert message in line
    assert "Compiling" not in caplog.text
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
