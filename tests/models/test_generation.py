import jax
import numpy as np
import pytest
from charm_models import GPT, generate, generate_batch
from charm_models.model import generation
from models.plain_gpt import GEMMA, GPT2, LLAMA, mesh, random_weights

from models import plain_gpt

PROMPT = [3, 1, 4, 1, 5]


@pytest.mark.parametrize(
    ("config", "sizes"),
    [(LLAMA, {"seq": 3}), (GPT2, {"seq": 2, "tensor": 2, "explicit": True})],
)
def test_each_greedy_token_is_the_likeliest_under_a_plain_model(config, sizes):
    arrays = random_weights(config)
    new = list(generate(GPT(config, mesh=mesh(**sizes), arrays=arrays), PROMPT, 19))
    logits = jax.jit(plain_gpt.logits, static_argnums=0)(
        config, arrays, np.array([PROMPT + new[:-1]])
    )
    assert new == logits[0, len(PROMPT) - 1 :].argmax(-1).tolist()
    assert len(set(new)) > 2


def test_prompts_of_unequal_lengths_go_past_their_window_side_by_side():
    arrays, prompts = random_weights(GEMMA), [PROMPT, [9], [2, 7, 1, 8, 2, 8, 1, 8]]
    model = GPT(GEMMA, mesh=mesh(data=2, seq=2), arrays=arrays)
    answers = generate_batch(model, prompts, 12, temperature=30.0, top_k=2)
    rows = np.array([(p + new + [0] * 8)[:20] for p, new in zip(prompts, answers, strict=True)])
    logits = jax.jit(plain_gpt.logits, static_argnums=0)(GEMMA, arrays, rows)
    for prompt, new, row in zip(prompts, answers, np.argsort(logits)[..., -2:], strict=True):
        assert all(token in row[n] for n, token in enumerate(new, len(prompt) - 1))
        assert len(set(new)) > 1
    stopped = generate_batch(model, prompts, 12, temperature=30.0, top_k=2, stop_tokens=answers[0])
    assert stopped[0] == []
    assert all(a[: len(b)] == b for a, b in zip(answers, stopped, strict=True))


def test_the_cache_is_sharded_along_the_sequence():
    model = GPT(LLAMA, mesh=mesh(seq=4), arrays=random_weights(LLAMA))
    program = generation.prefill.lower(model, np.zeros((1, 8), int), np.array([7]), 64)
    keys = program.compile().output_shardings["keys"]
    assert keys.shard_shape(program.out_info["keys"].shape) == (2, 1, 16, 2, 6)


def test_sampling_follows_its_seed_and_stops():
    model = GPT(LLAMA, arrays=random_weights(LLAMA))

    def sample(**options):
        return list(generate(model, PROMPT, 12, temperature=1.0, **options))

    first = sample()
    assert sample() == first != sample(seed=1)
    assert sample(stop_tokens={first[5]}) == first[: first.index(first[5])]


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({"temperature": 1.0}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1.0, "top_k": 3}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1.0, "top_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_tokens_are_drawn_with_their_chances(options, chances):
    draw = jax.jit(jax.vmap(generation.Sampling(**options), (None, 0)))
    tokens = draw(np.log([0.1, 0.4, 0.2, 0.3]), jax.random.split(jax.random.key(0), 8000))
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 8000, chances, atol=0.02)


@pytest.mark.parametrize(
    ("prompt", "count", "options", "message"),
    [
        ([], 1, {}, "1 or more tokens"),
        ([37], 1, {}, "token 37 is outside"),
        (PROMPT, 20, {}, "24 is more than this model's 23"),
        (PROMPT, 1.5, {}, "max_new_tokens is 1.5; give a whole number"),
        (PROMPT, 1, {"top_k": 5}, "do nothing at temperature 0"),
        (PROMPT, 1, {"temperature": -1}, "temperature is -1"),
    ],
)
def test_mistakes_raise_before_the_first_token_is_asked_for(prompt, count, options, message):
    with pytest.raises(ValueError, match=message):
        generate(GPT(GPT2, arrays=random_weights(GPT2)), prompt, count, **options)
