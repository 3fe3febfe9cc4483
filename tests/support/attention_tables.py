"""Prints two of the results' tables: the bytes of a Gemma 3's attention, and the modelled time of a
chunk against a cache of 1M. It only traces: `python tests/support/attention_tables.py`.
"""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from charm_models import ModelConfig, build_step
from jax.sharding import AbstractMesh, Mesh

import charm_jax

H100 = charm_jax.Topology.preset("h100")
GEMMA_3_27B = ModelConfig(
    "gemma3", 262_208, 62, 5376, 21_504, 32, 16, 128, 131_072, windows=(1024,) * 5 + (None,)
)


def gemma():
    mesh = Mesh(np.array(jax.devices()), ("seq",))
    options = {"batch": 1, "length": 131_072, "dtype": "bfloat16", "topology": H100}
    step, state, batch = build_step(GEMMA_3_27B, mesh, abstract=True, **options)
    print(charm_jax.explain(step, state, batch))


def chunk(queries, devices, offset=None):
    def attend(traced, query, key):
        return charm_jax.dot_product_attention(
            query,
            key,
            key,
            is_causal=True,
            query_offset=traced if offset is None else offset,
            mesh=AbstractMesh((devices,), ("seq",)),
            topology=H100,
        )

    shapes = ((1, queries, 32, 128), (1, 2**20, 8, 128))
    arrays = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    return charm_jax.explain(attend, 0, *arrays)[0]


def chunks(devices, offset=None):
    """Finds each size at which the planner changes its mind, and the largest step in time from a
    size to the next."""
    found = {}

    def whole(size):
        if size not in found:
            found[size] = chunk(size, devices, offset)
        return found[size].replicated

    for low, high in pairwise(4**power for power in range(10)):
        while whole(low) != whole(high) and high > low + 1:
            middle = (low + high) // 2
            low, high = (middle, high) if whole(middle) == whole(low) else (low, middle)
    for size in (devices - 1, devices, 2**20 // devices):
        whole(size), whole(size + 1)
    seconds = {size: record.forward_seconds for size, record in found.items()}
    step = max(abs(np.log(seconds[n + 1] / seconds[n])) for n in found if n + 1 in found)
    print(f"{devices} devices, offset {offset}: the largest step is {np.expm1(step):.1%}")
    for size, record in sorted(found.items()):
        if size + 1 in found or size - 1 in found or size in (1, 256, 4096):
            sent, how = record.forward_bytes / 1e6, record.schedule or "the keys stay put"
            print(f"{size:>9,} {1e3 * seconds[size]:9.3f} ms {sent:8,.1f} MB  {how}")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 16)
    gemma()
    chunks(8)
    chunks(16)
    chunks(8, offset=2**19)
