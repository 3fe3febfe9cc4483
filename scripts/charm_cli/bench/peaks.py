"""GPUs' peak rates, of which model FLOPs utilisation (MFU) is a share."""

import re

# NVIDIA's nominal TFLOP/s in bfloat16, without sparsity, by the first pattern that the name has.
PEAK_TFLOPS = {
    r"H[12]00 NVL": 835,
    r"H[18]00 PCIe": 756,
    r"G?H[128]00": 989,
    r"A[18]00": 312,
    r"GB[23]00": 2500,
    r"B[23]00": 2250,
    r"H20": 148,
    r"L40S": 362,
    r"L20": 119.5,
}


def peak_tflops(device_kind: str, dtype: str) -> float | None:
    """One device's peak, or None if it is not known: as for a part of a GPU, or in float32."""
    if dtype != "bfloat16" or "MIG" in device_kind:
        return None
    known = (x for name, x in PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", device_kind))
    return next(known, None)
