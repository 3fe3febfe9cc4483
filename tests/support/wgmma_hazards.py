"""Finds instructions in Hopper machine code that disturb the registers of a running `wgmma`.

A `wgmma` runs on after it is issued, until a wait retires its group. Until then nothing may write
its left operand, or read or write its accumulator. ptxas before 13.3 can reuse a left operand's
registers too early (triton-lang/triton issue 9433). The PTX is right, so ptxrun can't see that.
"""

import re
from typing import NamedTuple

ACCUMULATOR, LEFT_OPERAND = "accumulator", "left operand"
MOST_GROUPS = 8  # Older ones are forgotten, which bounds the walk of a loop that never waits.

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;?\s*$")
_LABEL = r"\.L_x_\d+"
# These name a register first, and only read it.
_ONLY_READS = ("BAR", "WARPSYNC", "NANOSLEEP", "RET", "BRX")


class Instruction(NamedTuple):
    address: str
    guarded: bool
    opcode: str
    operands: list[str]

    def __str__(self):
        return f"{self.address}: {self.opcode} {', '.join(self.operands)}"


def hazards(sass):
    """A line for each offending instruction in nvdisasm's text, on any path through the code."""
    code, labels = _parsed(sass)
    found, seen = {}, set()
    # A state is a place in the code, the registers of each running group, and those of the wgmmas
    # issued since the last group was closed.
    waiting = [(0, (), frozenset())]
    while waiting:
        place, groups, issued = state = waiting.pop()
        if state in seen or place == len(code):
            continue
        seen.add(state)
        instruction = code[place]
        if instruction.opcode.startswith("HGMMA"):
            issued |= _held_by(instruction)
            if "gsb0" in instruction.operands[-1]:
                groups, issued = (*groups, issued)[-MOST_GROUPS:], frozenset()
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            left_running = int(instruction.operands[-1], 16)
            groups = groups[-left_running:] if left_running else ()
        elif role := _disturbed(instruction, issued.union(*groups)):
            found[place] = f"{instruction} disturbs a running wgmma's {role}"
        waiting += [(after, groups, issued) for after in _successors(place, instruction, labels)]
    return [found[place] for place in sorted(found)]


def _parsed(sass):
    code, labels = [], {}
    for line in sass.splitlines():
        if label := re.match(f"({_LABEL}):", line):
            labels[label[1]] = len(code)
        elif parts := _LINE.search(line):
            operands = [operand.strip() for operand in parts[4].split(",")]
            code.append(Instruction(parts[1], bool(parts[2]), parts[3], operands))
    return code, labels


def _successors(place, instruction, labels):
    _, guarded, opcode, operands = instruction
    if opcode.startswith("BRA"):
        always = not guarded and len(operands) == 1 and "DIV" not in opcode
        return [labels[re.search(_LABEL, operands[-1])[0]], *[place + 1] * (not always)]
    return [] if opcode == "EXIT" and not guarded else [place + 1]


def _held_by(wgmma):
    accumulator, left, *_ = wgmma.operands
    columns = int(re.search(r"64x(\d+)x", wgmma.opcode)[1])
    held = {(ACCUMULATOR, register) for register in _registers(accumulator, columns // 2)}
    return held | {(LEFT_OPERAND, register) for register in _registers(left, 4)}


def _disturbed(instruction, held):
    if not held:
        return None
    _, _, opcode, operands = instruction
    width = _width(opcode)
    # A shuffle, an atomic or a logical operation may name a predicate before its result.
    after_predicate = opcode.startswith(("SHFL", "ATOM", "LOP3")) and operands[0].startswith("P")
    result = operands[after_predicate]
    writes = re.match(r"R\d", result) and not opcode.startswith(_ONLY_READS)
    written = _registers(result, width) if writes else set()
    stored = width if opcode.startswith("ST") else 1
    read = set().union(*(_registers(x, 1 if "[" in x else stored) for x in operands))
    for role, touched in ((LEFT_OPERAND, written), (ACCUMULATOR, written | read)):
        if any((role, register) in held for register in touched):
            return role
    return None


def _registers(operand, count):
    """The numbers of the registers that start at those named; `R4.64` is always two."""
    named = re.findall(r"(?<!\w)R(\d+)(\.64)?", operand)
    return {int(first) + i for first, pair in named for i in range(2 if pair else count)}


def _width(opcode):
    """How many registers its result, or the data that it stores, fills."""
    if matrices := re.match(r"(LD|ST)SM.*\.(\d)$", opcode):
        return int(matrices[2])
    if ".128" in opcode:
        return 4
    return 2 if re.search(r"\.64|\.WIDE|^CS2R(?!\.32)", opcode) else 1
