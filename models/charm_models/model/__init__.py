"""The GPT: a pre-norm decoder as a tree of Flax NNX modules.

Start with `gpt`, then `layers/`. `config` has the sizes and features, whose defaults come from
`families/`, and `rotary` has RoPE. `weights/` initialises the tree and names its arrays for files.

`loss` runs the model under ``shard_map`` for logits, the loss and its gradients, with the chunked
`cross_entropy`, which `log_probabilities` offers to other models. `generation` samples with a KV
cache, `lora` adds adapters, and `inputs` checks what a user passes in. `footprint` estimates a
step's memory, and `remat_choice` picks from that what the backward pass recomputes.
"""
