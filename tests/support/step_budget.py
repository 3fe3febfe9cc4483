"""Models where the time of a program compiled for H100 goes, from the text of its scheduled HLO.

    charges = step_budget.count(compiled.as_text(), forward_seconds, backward_seconds)
    step_budget.by_row(charges)  # Seconds of one device, by the kind of work.

The instructions run one after another, loops unrolled. A matmul takes its FLOPs over a fixed rate,
and any other kernel its bytes over the memory's rate, plus a launch. A transfer is hidden for as
long as the instructions between its start and its done take, and transfers on the same link queue.
`step_table.py` compiles the training steps and prints the table.
"""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

# Effective rates of an H100 cluster, in FLOP/s and bytes a second. Changing one makes the table
# incomparable with earlier ones.
MATMUL_RATE, MEMORY_RATE, LAUNCH_SECONDS = 700e12, 2.7e12, 3e-6
INSIDE_RATE, BETWEEN_RATE, NODE_SIZE = 365e9, 42.5e9, 8
HOST_RATE = 50e9  # Each way. Assumed: four fifths of the peak of PCIe 5.

KERNELS, RECOMPUTED_KERNELS = "Attention's kernels", "Recomputed attention"
MATMULS, COPIES, PASSES = "Matmuls", "Attention's copies", "Other passes over memory"
PERMUTES, COLLECTIVES = "Exposed permutes", "Other exposed collectives"
HOST_COPIES = "Exposed host copies"

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
FREE |= {"partition-id", "after-all"}
SENDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
HOST_SPACE = "S(5)"  # In an array's layout.


@dataclass(eq=False)
class Instruction:
    name: str
    shape: str
    opcode: str
    attributes: str
    operands: list["Instruction"] = field(default_factory=list, repr=False)
    users: list["Instruction"] = field(default_factory=list, repr=False)
    callees: dict[str, list[list["Instruction"]]] = field(default_factory=dict, repr=False)

    @property
    def body(self):
        """The instructions inside a fusion or an asynchronous call."""
        return self.callees.get("calls", [[]])[0]

    @functools.cached_property
    def source(self):
        """The JAX operation that it came from, with its name scopes."""
        found = re.search(r'op_name="([^"]*)"', self.attributes)
        return found[1] if found else ""

    @functools.cached_property
    def attention_pass(self):
        """For an attention kernel: "forward", "backward" or "recomputed". Otherwise None."""
        if "mosaic_gpu" not in self.attributes[:80]:
            return None
        if "attention_backward" in self.source:
            return "backward"
        return "recomputed" if "rematted_computation" in self.source else "forward"


class Transfer(NamedTuple):
    link: str
    row: str
    seconds: float


class Charge(NamedTuple):
    """The time that one run of an instruction adds to the step."""

    instruction: Instruction
    row: str
    seconds: float


def count(text, forward_seconds, backward_seconds):
    """A `Charge` for each instruction that runs, in order.

    HLO does not say what an attention kernel does, so the caller gives the seconds of all the
    forward kernels and of all the backward ones. Each pass's kernels share them equally.
    """
    program = list(_unrolled(parse(text)))
    launches = Counter(instruction.attention_pass for instruction in program)
    seconds = dict.fromkeys(("forward", "recomputed"), forward_seconds)
    seconds["backward"] = backward_seconds
    return list(_run(program, {name: x / max(launches[name], 1) for name, x in seconds.items()}))


def by_row(charges):
    seconds = Counter()
    for charge in charges:
        seconds[charge.row] += charge.seconds
    return seconds


def parse(text):
    """The instructions of the entry computation, linked to their operands and callees."""
    computations = {}  # HLO lists a computation before its callers, and the entry last.
    for name, lines in re.findall(r"(?ms)^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)\n\}", text):
        known = {}
        pattern = r"(?m)^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)"
        for own, shape, opcode, operands, attributes in re.findall(pattern, lines):
            known[own] = new = Instruction(own, shape, opcode, attributes)
            new.operands = [_operand(known, x) for x in re.findall(r"%([^\s,]+)", operands)]
            for operand in new.operands:
                operand.users.append(new)
            for key, names in re.findall(r"(\w+)=(%[^\s,]+|\{%[^}]*\})", attributes):
                called = re.findall(r"%([^\s,}]+)", names)
                new.callees[key] = [computations[x] for x in called if x in computations]
        computations[name] = list(known.values())
    return computations[re.search(r"(?m)^ENTRY %(\S+)", text)[1]]


def _operand(known, name):
    if "#" not in name:
        return known[name]
    whole, index = name.split("#")  # An element of a tuple.
    shape = re.findall(r"\w+\[[\d,]*\](?:\{[^}]*\})?", known[whole].shape)[int(index)]
    return Instruction(name, shape, "get-tuple-element", "")


def _unrolled(computation):
    """The instructions in the order that they run. A conditional takes its slowest branch, since
    devices that take different ones wait for each other at the next collective."""
    for instruction in computation:
        callees = instruction.callees
        if instruction.opcode == "while":
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes)
            if not trips:
                raise ValueError(f"{instruction.name} has no known trip count")
            yield from list(_unrolled(callees["body"][0])) * int(trips[1])
        elif instruction.opcode == "conditional":
            keys = "branch_computations", "true_computation", "false_computation"
            branches = [list(_unrolled(x)) for key in keys for x in callees.get(key, [])]
            yield from max(branches, key=_branch_cost)
        elif instruction.opcode == "call":
            yield from _unrolled(callees["to_apply"][0])
        elif instruction.opcode not in FREE and "AllocateBuffer" not in instruction.attributes[:80]:
            yield instruction


def _branch_cost(branch):
    """Kernels outweigh all else: their seconds are not known until the branches are chosen."""
    kernel_seconds = {x.attention_pass: 1e3 for x in branch}
    return sum(charge.seconds for charge in _run(branch, kernel_seconds))


def _run(program, kernel_seconds):
    now, link_free_at, arrivals = 0.0, Counter(), {}
    transfer_of, work_of = functools.cache(_transfer), functools.cache(_work)
    for instruction in program:
        opcode = instruction.opcode
        start = instruction.operands[0] if opcode.endswith("-done") else instruction
        if transfer := transfer_of(start):
            if start is instruction:
                begins = max(now, link_free_at[transfer.link])
                arrivals[start] = link_free_at[transfer.link] = begins + transfer.seconds
            row = transfer.row
            seconds = 0.0 if opcode.endswith("-start") else max(arrivals.pop(start) - now, 0.0)
        elif opcode.endswith("-done"):
            continue
        elif name := instruction.attention_pass:
            row = RECOMPUTED_KERNELS if name == "recomputed" else KERNELS
            seconds = kernel_seconds[name]
        else:
            row, seconds = work_of(instruction)
        now += seconds
        yield Charge(instruction, row, seconds)


def _work(instruction):
    if flops := _flops(instruction):
        return MATMULS, flops / MATMUL_RATE
    ours = re.search("attend_shards|attention_forward|attention_backward", instruction.source)
    return COPIES if ours else PASSES, _bytes_touched(instruction) / MEMORY_RATE + LAUNCH_SECONDS


def _transfer(instruction):
    if to_host_and_bytes := _host_copy(instruction):
        to_host, size = to_host_and_bytes
        return Transfer("to host" if to_host else "from host", HOST_COPIES, size / HOST_RATE)
    if seconds := max(_link_seconds(instruction)):
        permutes = "permute" in instruction.opcode or "_collectives_group" in instruction.attributes
        return Transfer("network", PERMUTES if permutes else COLLECTIVES, seconds)
    return None


def _host_copy(instruction):
    """Whether it copies to the host or from it, and how many bytes; or None if it does neither."""
    result = instruction.users[0] if instruction.opcode.endswith("-start") else instruction
    if HOST_SPACE in result.shape:
        return True, sum(_bytes(x) for x in instruction.operands if HOST_SPACE not in x.shape)
    if any(HOST_SPACE in x.shape for x in instruction.operands):
        return False, _bytes(result)
    return None


def _link_seconds(instruction):
    """How long its collectives keep a device's links busy, inside the node and between nodes."""
    kind = instruction.opcode.removesuffix("-start")
    if kind not in SENDS:
        return [sum(x) for x in zip((0, 0), *map(_link_seconds, instruction.body), strict=True)]
    given = sum(map(_bytes, instruction.operands))
    if kind == "collective-permute":
        listed = re.search(r"pairs=\{(.*?)\}\}", instruction.attributes)[1]
        pairs = re.findall(r"(\d+),(\d+)", listed)
        far = any(int(a) // NODE_SIZE != int(b) // NODE_SIZE for a, b in pairs)
        return (0, given / BETWEEN_RATE) if far else (given / INSIDE_RATE, 0)
    group = _first_group(instruction.attributes)
    size, near = len(group), sum(device < NODE_SIZE for device in group)
    sent = given * (size - 1) * {"all-gather": 1, "all-reduce": 2 / size}.get(kind, 1 / size)
    # NCCL's rings spread what leaves a node over the uplinks of all its devices.
    far = given * (size - near) / size if kind == "all-to-all" else sent / near
    return sent / INSIDE_RATE, far / BETWEEN_RATE * (near < size)


def _first_group(attributes):
    """The devices that a collective joins with device 0."""
    if found := re.search(r"groups=mesh\[(.*?)\].*?\{(.*?)\}", attributes):
        group = [0]
        for axis, size in re.findall(r"('\w+')=(\d+)", found[1]):
            members = range(int(size) if axis in found[2] else 1)
            group = [device * int(size) + i for device in group for i in members]
        return group
    if found := re.search(r"groups=\[\d+,(\d+)\]", attributes):
        return range(int(found[1]))  # An iota, whose devices are taken to be neighbours.
    return [int(x) for x in re.search(r"groups=\{\{([\d,]+)", attributes)[1].split(",")]


def _flops(instruction):
    axes = re.search(r'lhs_contracting_dim\w+(?:=\{|":\[)([\d,"]*)', instruction.attributes)
    if not axes or not (instruction.opcode == "dot" or "__cublas" in instruction.attributes[:80]):
        return sum(map(_flops, instruction.body))
    left = _dimensions(instruction.operands[0])
    contracted = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes[1]))
    return 2 * math.prod(_dimensions(instruction)) * contracted


def _bytes_touched(instruction):
    """A fusion reads only what it slices, and updates a slice in place."""
    if not (body := instruction.body):
        return _bytes(instruction) + sum(map(_bytes, instruction.operands))
    if instruction.opcode == "async-start":
        return sum(_bytes_touched(x) for x in body if x.opcode not in FREE)
    read = sum(_bytes_read(x) for x in body if x.opcode == "parameter")
    updates = [x for x in body if x.opcode == "dynamic-update-slice"]
    if updates and math.prod(_dimensions(updates[-1])) == math.prod(_dimensions(instruction)):
        return read + sum(_bytes(x.operands[1]) for x in updates)
    return read + _bytes(instruction)


def _bytes_read(array):
    def read_by(user):
        if user.opcode == "bitcast":
            return _bytes_read(user)
        if user.opcode in ("slice", "dynamic-slice", "gather"):
            return _bytes(user)
        in_place = user.opcode == "dynamic-update-slice" and user.operands[0] is array
        return 0 if in_place else math.inf

    users = set(array.users)
    return min(_bytes(array), sum(map(read_by, users))) if users else _bytes(array)


def _arrays(instruction):
    """The bytes of an element and the dimensions, for each array in its result."""
    found = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", instruction.shape)
    return [(int(bits or 8) / 8, [int(n) for n in sizes.split(",") if n]) for bits, sizes in found]


def _dimensions(instruction):
    return _arrays(instruction)[0][1]


def _bytes(instruction):
    return sum(width * math.prod(dimensions) for width, dimensions in _arrays(instruction))
