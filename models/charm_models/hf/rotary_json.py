"""Rotary settings in ``config.json``, read as ``transformers`` 5 reads them.

Version 5 gathers in ``rope_parameters`` what version 4 has in ``rope_theta`` and ``rope_scaling``.
Both read the older form, so that is what is written.
"""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from charm_jax._base.checks import positive_number, whole_number
from charm_models.hf.hub import JsonObject
from charm_models.model.config import ModelConfig
from charm_models.model.families.family import FULL, SLIDING, Family
from charm_models.model.rotary import RotaryScaling, Scaling, YaRN, yarn_attention_factor

PARTIAL = "partial_rotary_factor"  # transformers applies it in the families that have a default.


def read(fields: JsonObject, family: Family) -> dict[str, Any]:
    """The RoPE fields of a `ModelConfig`. ``fields`` must include the family's defaults."""
    if fields.get("rope_interleaved", False) is not False:
        raise _unsupported("rope_interleaved", fields["rope_interleaved"], False)
    parameters, scaling = (_object(fields, name) for name in ("rope_parameters", "rope_scaling"))
    if PARTIAL not in family.defaults:
        by_layer = (_object(parameters, name) for name in (FULL, SLIDING))
        for each in (fields, scaling, parameters, *by_layer):
            if each.get(PARTIAL) not in (1, None):
                raise _unsupported(PARTIAL, each[PARTIAL], 1)
    if family.window_rotary:
        if parameters.keys() - {FULL, SLIDING}:
            raise ValueError(f"rope_parameters is {parameters}; put it under {FULL} and {SLIDING}")
        full = {**(_object(parameters, FULL) or {"rope_type": "default"}), **scaling}
        sliding = _object(parameters, SLIDING)
        return {
            "rotary_base": full.get("rope_theta", fields["rope_theta"]),
            "rotary_scaling": _scaling(full, fields),
            "window_rotary_base": sliding.get("rope_theta", fields["rope_local_base_freq"]),
            "window_rotary_scaling": _scaling(sliding, fields),
        }
    used = scaling or parameters
    if not {FULL, SLIDING}.isdisjoint(used):
        raise _unsupported("rope_parameters", dict(used), "one set for all layers")
    base = used.get("rope_theta", fields["rope_theta"])
    if parameters.get("rope_theta", base) != base:
        warnings.warn(
            "config.json has both rope_scaling and rope_parameters, and transformers then drops the"
            f" second, so the rotary base is {base:,} in place of {parameters['rope_theta']:,};"
            " move the scaling into rope_parameters to keep both",
            stacklevel=2,
        )
    fraction = used.get(PARTIAL, fields.get(PARTIAL))
    fraction = 1 if fraction is None else positive_number(PARTIAL, fraction)
    return {
        "rotary_base": base,
        "rotary_scaling": _scaling(used, fields),
        "rotary_fraction": None if fraction == family.features.rotary_fraction else fraction,
    }


def write(config: ModelConfig, family: Family) -> dict[str, object]:
    fields: dict[str, object] = {"rope_theta": config.rotary_base}
    fields["rope_scaling"] = _fields(config.rotary_scaling)
    if PARTIAL in family.defaults:
        fields[PARTIAL] = config.features.rotary_fraction
    if not family.window_rotary:
        return fields
    base, scaling = config.window_rotary_base, config.window_rotary_scaling
    if base is None:
        base, scaling = config.rotary_base, config.rotary_scaling
    if scaling is not None:  # The older form has no place for it.
        fields["rope_parameters"] = {FULL: {"rope_type": "default"}, SLIDING: _fields(scaling)}
    return fields | {"rope_local_base_freq": base}


def _object(fields: JsonObject, name: str) -> JsonObject:
    if not isinstance(value := fields.get(name) or {}, Mapping):
        raise ValueError(f"{name} is {value!r}; give an object with a rope_type, or null")
    return value


def _unsupported(name: str, value: object, wanted: object) -> ValueError:
    return ValueError(f"{name} = {value!r} is not supported; use a model that has {wanted}")


def _scaling(rotary: JsonObject, fields: JsonObject) -> Scaling | None:
    kind = rotary.get("rope_type", rotary.get("type", "default"))
    if kind == "default":
        if rotary.get("factor") not in (1, None):
            warnings.warn(
                f"config.json has a rotary factor of {rotary['factor']} and no rope_type that takes"
                ' one, so it is ignored, as transformers does; add "rope_type": "linear" or "yarn"',
                stacklevel=2,
            )
        return None
    if kind == "linear":
        return RotaryScaling(rotary["factor"])
    longest, name = fields["max_position_embeddings"], "original_max_position_embeddings"
    original = whole_number(name, fields.get(name, rotary.get(name, longest)))
    if kind == "llama3":
        low, high = rotary["low_freq_factor"], rotary["high_freq_factor"]
        return RotaryScaling(rotary["factor"], original, low, high)
    if kind == "yarn":
        return _yarn(rotary, original, longest)
    raise ValueError(
        f"rope_scaling of rope_type {kind!r} is not supported;"
        " use a model with linear, llama3, yarn or none"
    )


def _yarn(rotary: JsonObject, original: int, longest: int) -> YaRN:
    yarn = YaRN(
        longest / original if rotary["factor"] is None else rotary["factor"],
        original,
        rotary.get("beta_fast") or 32,
        rotary.get("beta_slow") or 1,
        rotary.get("attention_factor"),
        rotary.get("truncate", True),
    )
    if yarn.attention_factor is None and rotary.get("mscale") and rotary.get("mscale_all_dim"):
        over, under = (
            yarn_attention_factor(yarn.factor, positive_number(name, rotary[name]))
            for name in ("mscale", "mscale_all_dim")
        )
        return dataclasses.replace(yarn, attention_factor=over / under)
    return yarn


def _fields(scaling: Scaling | None) -> dict[str, object] | None:
    if scaling is None:
        return None
    if scaling.original_length is None:
        return {"rope_type": "linear", "factor": scaling.factor}
    shared = {"factor": scaling.factor, "original_max_position_embeddings": scaling.original_length}
    if isinstance(scaling, YaRN):
        usual = vars(YaRN(scaling.factor, scaling.original_length))
        own = {name: value for name, value in vars(scaling).items() if value != usual[name]}
        return {"rope_type": "yarn", **shared, **own}
    return {
        "rope_type": "llama3",
        **shared,
        "low_freq_factor": scaling.low_frequency_factor,
        "high_freq_factor": scaling.high_frequency_factor,
    }
