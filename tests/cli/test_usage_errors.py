from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from charm_cli._base import output
from charm_cli._base.errors import UsageError, usage_errors
from charm_cli.runtime.limits import MOST_SIZE, MOST_TURNS

import charm_jax
from charm_jax.attention import per_shard

TINY = "--mesh seq=2 --batch 1 --length 8 --heads 2 --head-dim 4"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan --schedule rign", "unknown schedule 'rign'"),
        ("plan --topology nowhere.toml", "nowhere.toml is no file and no preset"),
        ("plan --devices 12", "group_size 8 does not divide the 12 devices"),
        ("plan --devices 0", "devices is 0"),
        ("plan --length 4k", "--length 4k: give whole numbers"),
        ("plan --heads 12 --kv-heads 5", "key heads that divides 12"),
        ("plan --window 1,2,3", "--window 1,2,3"),
        ("plan --memory-limit 10", "no schedule fits"),
        ("plan --plot missing/p.png", "missing/p.png can't be written"),
        ("plan --plot p.gif", "end it in .png"),
        ("plan --batch 1,2 --trace t.json", "one shape"),
        ("plan --colour", "--colour"),
        (f"bench attention {TINY} --schedule ring,nope", "unknown schedule 'nope'"),
        (f"bench attention {TINY} --dtype int8", "int8"),
        (f"bench attention {TINY} --implementation pallas", "pallas"),
        ("bench attention --mesh seq=2,data=2 --batch 3", "--batch 3"),
        ("bench attention --mesh sequence=2", "sequence=2"),
        ("bench attention --preset paper --mesh seq=4", "16 or 32 devices"),
        ("bench attention --preset paper --batch 2", "drop the preset"),
        ("bench attention --mbit 10", "add --emulate"),
        ("bench attention --emulate 1x4", "at least 2 nodes"),
        ("bench attention --emulate 2x2 --uplink rack", "--uplink rack"),
        ("bench attention --emulate 2x2 --slurm", "starts its own processes"),
        ("bench kernel --contenders cudnn", "GPU, not cpu"),
        ("bench kernel --layout zigzag", "--layout zigzag"),
        ("bench kernel --tune", "run it on an Ampere, Ada, Hopper or Blackwell GPU"),
        ("bench kernel --decode --window 4", "drop --window"),
        ("doctor --only kernels", "--only kernels is unknown"),
        ("bench matmul --tensor-mode fast", "--tensor-mode fast"),
        ("bench matmul --mesh tensor=4 --tokens 10", "--tokens 10"),
        ("bench train --model huge", "huge"),
        ("doctor --save-topology missing/t.toml", "missing/t.toml can't be written"),
    ],
)
def test_a_mistake_gets_one_line(command, line, message):
    status, out, errors = command(line)
    assert (status, out) == (2, "")
    assert message in errors and errors.count("\n") == 1


SIZES = {
    "bench attention --mesh seq=2": "batch length heads head-dim iterations warmup",
    "bench kernel": "batch length heads head-dim",
    "bench kernel --decode": "batch length",
    "bench matmul --mesh tensor=2": "tokens width hidden",
    "bench train --mesh seq=2": "batch length",
    "train": "batch length layers width hidden heads kv-heads head-dim vocab-size",
    "train --dry-run": "batch length layers",
    "generate --model run": "max-new-tokens",
    "plan": "devices",
}


@pytest.mark.parametrize("line", SIZES)
def test_absurd_sizes_are_refused_with_the_limit(command, line):
    for flag in SIZES[line].split():
        for size in (10**10, 10**40):
            status, _, errors = command(f"{line} --{flag} {size}")
            assert (status, errors.count("\n")) == (2, 1), flag
            limits = ("devices have", "to 4,096", str(MOST_SIZE), f"{MOST_TURNS}")
            assert any(limit in errors.replace(str(size), "") for limit in limits), errors


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --length 500000000 --batch 1000", "GB in all"),
        ("train --width 100000000", "GB in all"),
        ("plan --devices 4096", "above 2,048"),
    ],
)
def test_sizes_that_are_legal_and_hopeless(command, line, message):
    status, _, errors = command(line)
    assert status == 2 and message in errors


@pytest.mark.parametrize(
    "bug",
    ["jnp.broadcast_to(operands.query, (3,))", "np.ones(2) + np.ones(3)", "Fraction('broadcast')"],
    ids=["in jax", "in numpy", "in any other package"],
)
def test_a_bug_is_not_blamed_on_the_user(command, monkeypatch, bug):
    in_the_project = eval(
        f"lambda job, operands, context: {bug}", vars(per_shard) | {"np": np, "Fraction": Fraction}
    )
    monkeypatch.setattr(per_shard, "_attend", in_the_project)
    with pytest.raises(ValueError, match="broadcast"):
        command(f"bench attention {TINY} --head-dim 7 --schedule ring")


def test_a_refusal_under_jit_is_the_users_mistake():
    x = jnp.ones((1, 4, 1, 2))
    with pytest.raises(UsageError, match="not float32"), usage_errors():
        jax.jit(lambda x: charm_jax.dot_product_attention(x, x, x, implementation="pallas"))(x)


def test_escape_codes_in_a_name_are_spelled_out(command):
    _, _, errors = command("plan --topology a\x1b[2J\x9bb.toml")
    assert "a\\x1b[2J\\x9bb.toml" in errors and errors.rstrip().isprintable()
    assert output.harmless("é\ta\r\nb\rc\n") == "é\ta\r\nb\\x0dc\n"
