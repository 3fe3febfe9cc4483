"""Counts the bytes that a compiled GPU program sends, and that it moves beside its matmuls."""

import math
import re
from typing import NamedTuple

import hlo

MATMUL = r"__cublas|__triton\w*gemm|mosaic_gpu"
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id"}
SLICES = ("slice", "dynamic-slice")
# Of the larger of a collective's operand and result, what a device sends, over (n - 1) / n.
COLLECTIVES = {"all-gather": 1, "reduce-scatter": 1, "all-to-all": 1, "all-reduce": 2}


class Instruction(NamedTuple):
    opcode: str
    size: int  # Of its result, in bytes.
    operands: list[str]
    line: str


def parse(lines):
    found = {}
    for line in lines:
        name, shape, opcode, operands = re.search(
            r"%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)", line
        ).groups()
        size = sum(
            int(bits or 8) // 8 * math.prod(map(int, filter(None, dimensions.split(","))))
            for bits, dimensions in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
        )
        found[name] = Instruction(opcode, size, re.findall(r"%([^\s,]+)", operands), line)
    return found


def on_the_wire(compiled, devices):
    """Bytes from each device, if every collective is among `devices` and runs once."""
    total = 0
    for body in map(parse, hlo.computations(compiled).values()):
        for each in body.values():
            opcode = each.opcode.removesuffix("-start")
            given = sum(body[name].size for name in each.operands)
            if opcode == "collective-permute":
                total += given
            elif opcode in COLLECTIVES:
                whole = given * devices if opcode == "all-gather" else given
                total += COLLECTIVES[opcode] * whole * (devices - 1) // devices
    return total


def beside_matmuls(compiled):
    """Bytes read and written by each kernel that is neither a matmul nor a collective."""
    bodies = {name: parse(lines) for name, lines in hlo.computations(compiled).items()}
    entry = bodies[re.search(r"(?m)^ENTRY %(\S+)", compiled.as_text())[1]]
    moved = {}
    for name, each in entry.items():
        assert each.opcode not in ("while", "conditional", "call"), each.line
        collective = each.opcode.startswith((*COLLECTIVES, "collective-permute", "async"))
        if each.opcode in FREE or collective or re.search(f"{MATMUL}|AllocateBuffer", each.line):
            continue
        if each.opcode == "fusion":
            body = bodies[re.search(r"calls=%([^\s,]+)", each.line)[1]]
            if not any(re.search(MATMUL, inner.line) for inner in body.values()):
                moved[name] = of_fusion(body)
        else:
            moved[name] = each.size + sum(entry[operand].size for operand in each.operands)
    return moved


def of_fusion(body):
    """A slice reads only itself, and an update in place writes only itself."""

    def read(name):
        total = 0
        for user_name, user in body.items():
            if name not in user.operands:
                continue
            first = user.operands[0] == name
            if user.opcode == "bitcast":
                total += read(user_name)
            elif not (first and user.opcode == "dynamic-update-slice"):
                total += user.size if first and user.opcode in SLICES else body[name].size
        return min(total, body[name].size)

    def written(each):
        if each.opcode in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in each.operands)
        if each.opcode != "dynamic-update-slice":
            return each.size
        target, update = (body[name] for name in each.operands[:2])
        while target.opcode == "bitcast":
            target = body[target.operands[0]]
        if target.opcode == "dynamic-update-slice":
            return update.size + written(target)
        return update.size if target.opcode == "parameter" else each.size

    root = next(each for each in body.values() if each.line.lstrip().startswith("ROOT"))
    return written(root) + sum(read(n) for n, each in body.items() if each.opcode == "parameter")
