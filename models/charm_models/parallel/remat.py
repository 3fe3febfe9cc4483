"""Remat policies: what a training step keeps for its backward pass, and what it computes again.

They all give the same loss and gradients, and trade time for memory. `remat_choice` picks one.
"""

import dataclasses
from typing import Literal

import charm_jax

PolicyName = Literal[
    "save_all", "save_matmuls", "recompute", "tile_mlp", "offload", "recompute_attention"
]
Remat = bool | Literal["auto"] | PolicyName

# Names for ``jax.checkpoint``: each layer's input, each projection's result, and attention's
# output with its log-sum-exp.
LAYER_INPUT, MATMUL, ATTENTION = "layer_input", "matmul_result", charm_jax.CHECKPOINT_NAMES


@dataclasses.dataclass(frozen=True)
class RematPolicy:
    """One way to run the layers' backward pass.

    Attributes:
        saved: The names of what each layer keeps; the rest is recomputed. None keeps everything.
        offload: What is kept waits in the host's pinned memory, and not on the device.
        tile_mlp: The MLP takes a tile of the tokens at a time.
        group_heads: Attention takes a few heads at a time.
    """

    name: PolicyName
    saved: tuple[str, ...] | None
    offload: bool = False
    tile_mlp: bool = False
    group_heads: bool = False

    @property
    def recomputes_attention(self) -> bool:
        return self.saved is not None and ATTENTION[0] not in self.saved

    @property
    def compiler_options(self) -> dict[str, str] | None:
        """For the ``jit`` round a step. XLA's own rematerialisation counts the host's buffers
        against the device's memory, and would repeat matmuls in vain to get under it."""
        return {"xla_disable_hlo_passes": "rematerialization"} if self.offload else None


# From the most memory to the least.
POLICIES = {
    policy.name: policy
    for policy in [
        RematPolicy("save_all", None),
        RematPolicy("save_matmuls", (LAYER_INPUT, *ATTENTION, MATMUL)),
        RematPolicy("recompute", (LAYER_INPUT, *ATTENTION)),
        RematPolicy("tile_mlp", (LAYER_INPUT, *ATTENTION), tile_mlp=True),
        RematPolicy("offload", (LAYER_INPUT, *ATTENTION), offload=True, tile_mlp=True),
        RematPolicy(
            "recompute_attention", (LAYER_INPUT,), offload=True, tile_mlp=True, group_heads=True
        ),
    ]
}
RECOMPUTE = POLICIES["recompute"]
# What "auto" tries, fastest first. Saving everything repeats no matmul fewer than the first does.
FASTEST_FIRST = tuple(policy for policy in POLICIES.values() if policy.saved is not None)


def pinned_policy(remat: Remat) -> RematPolicy | None:
    """The policy that a ``remat`` option names, or None for ``"auto"``."""
    if remat in (True, False):
        return RECOMPUTE if remat else POLICIES["save_all"]
    if remat == "auto":
        return None
    if not isinstance(remat, str) or remat not in POLICIES:
        raise ValueError(
            f"remat is {remat!r}; give True, False or one of auto, {', '.join(POLICIES)}"
        )
    return POLICIES[remat]
