"""Compiles training steps for H100, and prints the modelled milliseconds of each kind of work.

    python tests/support/step_table.py                       # the table of docs/results/step.md
    python tests/support/step_table.py llama --keep DIR      # one column; saves DIR/llama.hlo
    python tests/support/step_table.py llama --read DIR --instructions 0.5  # compiles nothing

`step_budget.py` has the model. Reading saved programs needs no JAX.
"""

import argparse
import ast
import dataclasses
import json
import os
import re
from collections import Counter
from pathlib import Path

import step_budget

PEAK_RATE = 989e12  # An H100's dense bfloat16 FLOP/s, which MFU is a share of.
FORWARD_RATE, BACKWARD_RATE = 595e12, 516e12  # cuDNN's attention kernels.
PACKED_ROWS = 1024
NEEDED, RECOMPUTED = "Needed matmuls", "Recomputed matmuls"
BESIDE = "Beside kernels and needed matmuls"
WASTE = (
    RECOMPUTED,
    step_budget.RECOMPUTED_KERNELS,
    step_budget.COPIES,
    step_budget.PASSES,
    step_budget.PERMUTES,
    step_budget.COLLECTIVES,
    step_budget.HOST_COPIES,
)


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    batch: int
    length: int
    axes: dict[str, int]
    options: dict[str, object] = dataclasses.field(default_factory=dict)  # Of `build_step`.
    layers: int | None = None  # In place of the model's own number.


CASES = {
    "llama": Case("llama3-8b", 1, 131_072, {"seq": 16}),
    "llama-packed": Case("llama3-8b", 1, 131_072, {"seq": 16}, {"packed": True}),
    "llama-tensor": Case("llama3-8b", 1, 32_768, {"seq": 2, "tensor": 4}),
    **{
        f"gpt3-{schedule}": Case("gpt3-350m", 16, 16_384, {"seq": 16}, {"schedule": schedule})
        for schedule in ("ring", "charm", "auto")
    },
}


@dataclasses.dataclass(frozen=True)
class Step:
    """A compiled step, and what its text does not say. FLOPs and bytes are one device's."""

    hlo: str
    matmul_flops: float  # That the model needs, forward and backward, without attention.
    attention_flops: float  # Of the forward pass, over the visible pairs.
    memory_bytes: int

    def save(self, path):
        facts = {name: x for name, x in vars(self).items() if name != "hlo"}
        path.write_text(f"// {json.dumps(facts)}\n{self.hlo}")

    @classmethod
    def load(cls, path):
        facts, hlo = path.read_text().split("\n", 1)
        return cls(hlo, **json.loads(facts.removeprefix("// ")))

    def charges(self):
        flops = self.attention_flops
        return step_budget.count(self.hlo, flops / FORWARD_RATE, 2.5 * flops / BACKWARD_RATE)

    def column(self):
        """The table's rows. Times are in milliseconds."""
        seconds = step_budget.by_row(self.charges())
        total = sum(seconds.values())
        seconds[NEEDED] = self.matmul_flops / step_budget.MATMUL_RATE
        seconds[RECOMPUTED] = seconds[step_budget.MATMULS] - seconds[NEEDED]
        seconds[BESIDE] = sum(seconds[row] for row in WASTE)
        rows = (step_budget.KERNELS, NEEDED, *WASTE, BESIDE)
        return {row: 1e3 * seconds[row] for row in rows} | {
            "Step": 1e3 * total,
            "MFU, %": 100 * (self.matmul_flops + 3 * self.attention_flops) / total / PEAK_RATE,
            "GiB a device": self.memory_bytes / 2**30,
        }


def compile_step(case):
    import h100
    import numpy as np
    import opaque_kernels
    from charm_models import build_step, preset

    from charm_jax.planner import documents

    config = preset(case.model, case.length)
    config = dataclasses.replace(config, layers=case.layers or config.layers)
    devices = int(np.prod(list(case.axes.values())))
    node = min(devices, step_budget.NODE_SIZE)
    mesh = h100.mesh(devices // node, node, case.axes)
    sizes = {"batch": case.batch, "length": case.length}
    built = build_step(config, mesh, **sizes, abstract=True, dtype="bfloat16", **case.options)
    compiled = opaque_kernels.compile(*built)

    lengths = np.array([case.length])
    if case.options.get("packed"):  # Many rows, as one row's work depends on its longest document.
        rows = documents.typical().packed(PACKED_ROWS, case.length)
        lengths = np.concatenate([np.diff(starts) for starts in rows])
    total = np.average([config.flops_per_token(n) for n in lengths.tolist()], weights=lengths)
    matmuls = config.flops_per_token(1) - 6 * config.layers * config.heads * config.head_dim
    tokens = case.batch * case.length / devices
    attention = float(total - matmuls) / 3
    return Step(compiled.as_text(), tokens * matmuls, tokens * attention, h100.memory(compiled))


def print_table(columns):
    print("| | " + " | ".join(columns) + " |\n|---" + "|--:" * len(columns) + "|")
    for row in next(iter(columns.values())):
        digits = 1 if row.startswith(("MFU", "GiB")) else 0
        print(f"| {row} | " + " | ".join(f"{x[row]:z,.{digits}f}" for x in columns.values()) + " |")


def print_instructions(step, least_ms):
    """In the order of their first runs. Transfers are listed whatever they cost."""
    seconds, runs = Counter(), Counter()
    for instruction, row, each in step.charges():
        seconds[instruction, row] += each
        runs[instruction, row] += 1
    for (instruction, row), total in seconds.items():
        if 1e3 * total >= least_ms or "xposed" in row:
            shape = re.sub(r"\{[^}]*\}", "", instruction.shape)
            print(
                f"{1e3 * total:7.1f} ms {runs[instruction, row]:4}x {row:25} {instruction.name:34}"
                f" {shape[-44:]:44} {instruction.source[-70:]}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="save the programs there")
    parser.add_argument("--read", type=Path, metavar="DIR", help="count the programs saved there")
    parser.add_argument("--instructions", type=float, metavar="MS", help="list those of MS or more")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE",
        help="a field of Case or an option of build_step, in Python: length=8192, remat=False",
    )  # fmt: skip
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    if arguments.read and (arguments.set or arguments.keep):
        parser.error("--read compiles nothing, so --set and --keep have no use")
    changes = {k: ast.literal_eval(v) for k, v in (x.split("=", 1) for x in arguments.set)}
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    columns = {}
    for name in arguments.cases or CASES:
        if arguments.read:
            step = Step.load(arguments.read / f"{name}.hlo")
        else:
            step = compile_step(_changed(CASES[name], changes))
        if arguments.keep:
            arguments.keep.mkdir(parents=True, exist_ok=True)
            step.save(arguments.keep / f"{name}.hlo")
        if arguments.instructions is not None:
            print_instructions(step, arguments.instructions)
        columns[name] = step.column()
    print_table(columns)


def _changed(case, changes):
    fields = {name: x for name, x in changes.items() if name in vars(case)}
    options = {name: x for name, x in changes.items() if name not in fields}
    return dataclasses.replace(case, **{"options": case.options | options} | fields)


if __name__ == "__main__":
    main()
