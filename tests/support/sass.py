"""Compiles a jitted program for a GPU and reads what ptxas made of its Mosaic GPU kernels.

compiled, kernels = sass.compile(jax.jit(step).lower(*arguments_on_h100))
sass.assert_at_full_speed(kernels)
"""

import contextlib
import os
import re
import sys
import tempfile
from dataclasses import dataclass, replace
from unittest import mock

import wgmma_hazards
from jax.extend.mlir import ir


@dataclass(frozen=True)
class Kernel:
    name: str
    log: str  # ptxas's, verbose
    sass: str

    @property
    def instructions(self):
        return re.findall(r"(?m)/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(.*?)\s*;?$", self.sass)

    def loops(self, opcode="HGMMA"):
        """The instructions of each loop that has the opcode, in the order of the code."""
        starts, found = {}, []
        for label in re.finditer(r"(?m)^(\.L_x_\d+):|BRA(?:\.U \S+,)? `\((\.L_x_\d+)\)", self.sass):
            if label[1]:
                starts[label[1]] = label.end()
            elif label[2] in starts:
                body = replace(self, sass=self.sass[starts[label[2]] : label.start()])
                # A barrier's slow path lies after the exit, and jumps back too.
                if body.count(opcode) and not body.count("EXIT"):
                    found.append(body.instructions)
        return found

    def count(self, opcode):
        return sum(instruction.startswith(opcode) for instruction in self.instructions)

    @property
    def registers(self):
        """Of each thread at launch, before `setmaxnreg` shares them out."""
        return int(re.search(r"Used (\d+) registers", self.log)[1])

    @property
    def spilled_bytes(self):
        return int(re.search(r"(\d+) bytes spill stores", self.log)[1])

    @property
    def serialised(self):
        return "instructions are serialized" in self.log

    def overlapped(self, opcode):
        """How many such instructions run under each wgmma that a wait leaves in flight."""
        spans = re.findall(
            r"(?s)WARPGROUP\.DEPBAR\.LE gsb0, 0x1(.*?)WARPGROUP\.DEPBAR\.LE gsb0, 0x0", self.sass
        )
        return [span.count(opcode) for span in spans]


def compile(lowered):
    """The compiled program and its distinct kernels. `lowered` must not be compiled yet."""
    expected = _forget_compilations(lowered.compiler_ir())
    dumps = {"MOSAIC_GPU_DUMP_PTXAS": "1", "MOSAIC_GPU_DUMP_SASS": "1"}
    with tempfile.TemporaryFile("w+") as file:
        with mock.patch.dict(os.environ, dumps), _stdout_to(file):
            compiled = lowered.compile()
        file.seek(0)
        dump = file.read()
    found = re.findall(
        r"(?ms)^(ptxas .*?entry function '(\w+)'.*?)^\s*\.target(.*?)(?=^ptxas |\Z)", dump
    )
    kernels = [
        Kernel(name.removesuffix("_mosaic_gpu_kernel"), log, sass) for log, name, sass in found
    ]
    assert bool(kernels) == bool(expected), f"{expected} kernels were lowered; the dump: {dump}"
    return compiled, kernels


def assert_at_full_speed(kernels, opcode="HGMMA"):
    """Every kernel runs on the tensor cores, asynchronously and without spills, and ptxas has left
    its running products' registers alone."""
    assert kernels, "the program has no Mosaic GPU kernel"
    for kernel in kernels:
        assert kernel.count(opcode), f"{kernel.name} has no {opcode}"
        assert not kernel.spilled_bytes, kernel.log
        assert not kernel.serialised, kernel.log
        assert wgmma_hazards.hazards(kernel.sass) == [], kernel.name


def _forget_compilations(module):
    """Mosaic GPU compiles and dumps a kernel once a process, by its hash: give each a new one."""
    fresh = {}

    def rehash(operation):
        attributes = operation.attributes
        if "mhlo.backend_config" in attributes:
            config = {entry.name: entry.attr for entry in attributes["mhlo.backend_config"]}
            if "kernel_hash" in config:
                old = config["kernel_hash"].value_bytes
                config["kernel_hash"] = ir.StringAttr.get(
                    fresh.setdefault(old, os.urandom(len(old)))
                )
                attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(rehash)
    return len(fresh)


@contextlib.contextmanager
def _stdout_to(file):
    """The dumps come from C++, which `contextlib.redirect_stdout` does not reach."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
