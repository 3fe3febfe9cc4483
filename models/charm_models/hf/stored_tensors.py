"""How each of our weights is laid out in Hugging Face's files."""

import dataclasses
import math

import numpy as np

from charm_models.model.config import ModelConfig
from charm_models.model.families import FAMILIES
from charm_models.model.weights import inventory, stored_names


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """How one of our weights is stored in the files. There, heads and their channels are one axis.

    Attributes:
        keys: One a layer, if ``stacked``.
        merges: For each axis there, the sizes of ours that make it.
        sharing: The names of the weights that lie side by side on the last axis, this one among
            them at ``part``. GPT-2 has its query, key and value so.
        sections: Where each of our heads has a query, a key and values, their sizes. The files
            have all the heads' queries, then all the keys, then all the values.
        depthwise: It is a convolution's, and has an axis of 1 in the middle there.
    """

    keys: tuple[str, ...]
    stacked: bool
    merges: tuple[tuple[int, ...], ...]
    transposed: bool
    sharing: tuple[str, ...]
    part: int
    sections: tuple[int, ...]
    depthwise: bool

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, last = (math.prod(sizes) for sizes in self.merges)
        shape = (*leading, last * len(self.sharing))
        shape = shape[::-1] if self.transposed else shape
        return (shape[0], 1, *shape[1:]) if self.depthwise else shape

    def last_axis_spans(self, heads: range) -> list[slice]:
        """Where some heads (or rows) of the last axis lie in the files: a span for each section."""
        count, *channels = self.merges[-1]
        spans, start = [], self.part * math.prod(self.merges[-1])
        for size in self.sections or (math.prod(channels),):
            spans.append(slice(start + heads.start * size, start + heads.stop * size))
            start += count * size
        return spans

    def in_file_order(self, matrix: np.ndarray) -> np.ndarray:
        """Reorders a matrix's columns, this weight's last axis, from heads to sections."""
        if not self.sections:
            return matrix
        by_head = matrix.reshape(len(matrix), -1, sum(self.sections))
        sections = np.split(by_head, np.cumsum(self.sections)[:-1], -1)
        return np.hstack([section.reshape(len(matrix), -1) for section in sections])


def stored_tensors(config: ModelConfig) -> dict[str, StoredTensor]:
    """The layout of each weight of a model without adapters, by stored name."""
    family, axes_of = FAMILIES[config.family], inventory.logical_axes(config)

    def keys(name: str) -> tuple[str, ...]:
        stacked = axes_of[name][0] == "layers"
        layers = config.layers_of(stored_names.layer_type(name)) if stacked else [0]
        return tuple(family.tensors[name].format(number) for number in layers)

    keys_of, result = {name: keys(name) for name in axes_of}, {}
    for name, axes in axes_of.items():
        stacked = axes[0] == "layers"
        sharing = tuple(other for other in family.tensors if keys_of.get(other) == keys_of[name])
        merges: list[tuple[int, ...]] = []
        for axis in axes[stacked:]:
            heads = merges.pop() if merges and axis.endswith("_dim") else ()
            merges.append((*heads, getattr(config, axis)))
        result[name] = StoredTensor(
            keys=keys_of[name],
            stacked=stacked,
            merges=tuple(merges),
            transposed=stacked and family.transposed,
            sharing=sharing,
            part=sharing.index(name),
            sections=config.linear_qkv_dims if "linear_qkv_dim" in axes else (),
            depthwise="conv_size" in axes,
        )
    return result
