"""Finds the chat tokens that a base model has never learned.

Their rows in its tables are often all alike. No adapter can then make the model prefer one of them,
such as the end of a turn, so LoRA has to train those rows too.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from charm_models.hf import tensor_files
from charm_models.model.config import ModelConfig
from charm_models.tokenizer.tokenizer import Tokenizer

ALIKE = 0.05  # Two rows this close, relative to an ordinary row's norm, count as equal.
ORDINARY_ROWS = 256


def untrained(
    used: Sequence[int], config: ModelConfig, tokenizer: Tokenizer, weights: Path | None
) -> tuple[int, ...]:
    """Which of the special tokens in ``used`` the base model has not learned.

    All of them, if the model's own EOS is not the token with which the chat template ends a turn.
    Otherwise those whose embedding in the folder ``weights`` nearly equals that of another special
    or unused token.
    """
    own_ends = np.array(config.special_tokens.eos_token_id).ravel().tolist()
    if tokenizer.turn_end in used and tokenizer.turn_end not in own_ends:
        return tuple(used)
    if weights is None or not used:
        return ()
    spare = {*tokenizer.added_tokens.values(), *range(tokenizer.vocab_size, config.vocab_size)}
    others = sorted(token for token in spare if token < config.vocab_size)
    ordinary = np.linspace(0, config.vocab_size - 1, ORDINARY_ROWS).astype(int).tolist()
    found = set()
    for rows in tensor_files.table_rows(weights, config.without_lora(), [*others, *ordinary]):
        near = ALIKE * np.median(np.linalg.norm(rows[len(others) :], axis=1))
        for token in used:
            distances = np.linalg.norm(rows[: len(others)] - rows[others.index(token)], axis=1)
            found |= {token} if np.count_nonzero(distances <= near) > 1 else set()
    return tuple(sorted(found))
