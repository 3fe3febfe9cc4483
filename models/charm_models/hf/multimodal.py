"""Finds the text model in a checkpoint that also sees images."""

import re
from typing import Any

from charm_models.hf.hub import JsonObject
from charm_models.model.config import SpecialTokens
from charm_models.model.families import FAMILIES
from charm_models.model.families.family import Family

FAMILY_BY_TYPE = {f.multimodal.model_type: f for f in FAMILIES.values() if f.multimodal}
# Fields beside ``text_config`` that hold for the text model too.
SHARED = ("quantization_config", "auto_map", "dtype", "torch_dtype", *SpecialTokens._fields)
TIED = "tie_word_embeddings"
# Versions of transformers differ in the order of these.
OUTER_MODULES = re.compile(r"^(model\.|language_model\.)+")


def is_multimodal(fields: JsonObject) -> bool:
    return isinstance(kind := fields.get("model_type"), str) and kind in FAMILY_BY_TYPE


def text_config(fields: JsonObject) -> JsonObject:
    """The ``config.json`` that the text model would have alone. Any other is returned as it is."""
    if not is_multimodal(fields):
        return fields
    family = FAMILY_BY_TYPE[fields["model_type"]]
    assert family.multimodal is not None
    for name in fields.get("architectures") or ():
        if name not in (wanted := family.multimodal.architecture, family.architecture):
            raise ValueError(f"architecture {name} is not supported; use a {wanted}")
    if not isinstance(text := fields.get("text_config"), dict):
        raise ValueError(f"text_config is {text!r}; give an object with the text model's fields")
    own: dict[str, Any] = {"model_type": family.model_type, **text, "architectures": None}
    own |= {name: fields[name] for name in SHARED if fields.get(name) is not None}
    # Some of transformers' classes read the outer field, and some the inner. If either ties the
    # embeddings, the files may have no head; one that they do have is used in any case.
    if fields.get(TIED) is not None and not text.get(TIED):
        own[TIED] = fields[TIED]
    return own


def text_key(family: Family, key: str) -> str | None:
    """A tensor's key as `Family.tensors` has it, or None if it lies outside the text model."""
    if family.multimodal is None:
        return key.removeprefix(family.prefix)
    key = OUTER_MODULES.sub("", key)
    return None if key.startswith(family.multimodal.other_tensors) else key
