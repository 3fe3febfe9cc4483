"""The model families: which features each has, and how Hugging Face's files describe it.

Start with `family` for the fields, then `llama`, which most of the others extend. A new family is a
file here and a line in this table.
"""

from charm_models.model.families import gemma3, gpt2, llama, mistral, qwen2, qwen3, qwen3_5

FAMILIES = {
    "llama": llama.FAMILY,
    "gpt2": gpt2.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5": qwen3_5.FAMILY,
    "gemma3": gemma3.FAMILY,
}
