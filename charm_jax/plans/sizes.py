"""The sizes of a call's shards, which turn the fractions in a plan into counts of tokens."""

from dataclasses import dataclass

from charm_jax.plans.plan import Side


@dataclass(frozen=True)
class Sizes:
    devices: int
    batch: int
    query_tokens: int  # In one shard, as is `key_tokens`.
    key_tokens: int

    def tokens(self, side: Side) -> int:
        return self.query_tokens if side is Side.QUERY else self.key_tokens
