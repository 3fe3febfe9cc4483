"""Describes the public interface. As a script, it records a release: see `test_releases`."""

import dataclasses
import importlib
import inspect
import json
import re
import sys
import typing
from pathlib import Path

import charm_models
import jax
import manual
import typer
from charm_cli.main import app

import cais_jax
import charm_jax
from charm_jax.kernels.pallas import PallasKernel

PACKAGES = ("charm_jax", "cais_jax", "charm_models")
MODULES = (
    *PACKAGES,
    "charm_jax.flax",
    "charm_jax.masks",
    "cais_jax.dataflow",
    "cais_jax.flax",
    "charm_jax.kernels.pallas",
    "charm_jax.kernels.pallas.tuning",
)
# A manual describes these classes as a function's result, and need not name them.
RETURNED_BY = {
    "Estimate": "estimate",
    "Simulation": "simulate",
    "Order": "optimise",
    "Step": "optimise",
}


def tiny_config():
    return dataclasses.replace(charm_models.preset("tiny", 8), layers=1)


def tiny_step(**options):
    mesh = jax.make_mesh((1,), ("seq",), devices=jax.devices()[:1])
    return charm_models.build_step(tiny_config(), mesh, batch=1, length=8, abstract=True, **options)


def results():
    """What the public names return or hold, whose attributes a program reads too."""
    sizes = {"devices": 8, "batch": 1, "length": 8, "heads": 1, "head_dim": 8}
    found = charm_jax.estimate("ring", charm_jax.Topology.preset("h100"), **sizes)
    _, state, batch = tiny_step()
    return {
        "estimate()": found,
        "estimate().forward": found.forward,
        "estimate().forward.steps[0]": found.forward.steps[0],
        "attention_fn()": charm_jax.flax.attention_fn(),
        "rotary()": charm_jax.flax.rotary(),
        "PallasKernel()": PallasKernel(),
        "GPT()": charm_models.GPT(tiny_config()),
        "build_step()[1]": state,
        "build_step()[2]": batch,
        "Meter()": cais_jax.Meter(),
    }


def public_names(module):
    """Its ``__all__``, or without one the constants, functions and classes that it defines."""
    if hasattr(module, "__all__"):
        return module.__all__
    source = inspect.getsource(module)
    starts = ("\ndef {}(", "\nclass {}(", "\nclass {}:", "\n{} =", "\n{}:")
    defined = [name for name in vars(module) if any(s.format(name) in source for s in starts)]
    return [name for name in defined if not name.startswith("_")]


def parameters(function):
    """``[name, kind, default]`` for each, where a default of None means that there is none."""

    def text(default):
        return getattr(default, "__name__", None) or repr(default)

    if inspect.isclass(function) and "__init__" in vars(function):
        return parameters(function.__init__)[1:]  # NNX's metaclass hides the class's own.
    return [
        [p.name, p.kind.name, None if p.default is p.empty else text(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(value):
    """The public fields, attributes and methods that the project gives a class or an instance."""
    kind = value if inspect.isclass(value) else type(value)
    names = set() if value is kind else set(getattr(value, "__dict__", ()))
    for base in kind.__mro__:
        if base.__module__.startswith(PACKAGES):
            names |= {*vars(base), *inspect.get_annotations(base)}
    operators = {"__call__", "__add__", "__iter__", "__len__", "__getitem__"}
    return sorted(name for name in names if not name.startswith("_") or name in operators)


def has_signature(value):
    return inspect.isroutine(value) or (inspect.isclass(value) and not issubclass(value, Exception))


def describe(name, value):
    """Yields a name and its parameters, or None if it has none; then those of its members."""
    is_ours = getattr(value, "__module__", "").startswith(PACKAGES) and not typing.get_origin(value)
    yield name, parameters(value) if is_ours and has_signature(value) else None
    if is_ours and not inspect.isroutine(value):
        for member in members(value):
            found = getattr(value, member, None)
            is_method = inspect.isroutine(found) and callable(found)
            yield f"{name}.{member}", parameters(found) if is_method else None


def names():
    """Every public name with its parameters. A result's members come under the call's text."""
    values = results()
    for module in map(importlib.import_module, MODULES):
        values |= {
            f"{module.__name__}.{name}": getattr(module, name) for name in public_names(module)
        }
    return dict(pair for name, value in values.items() for pair in describe(name, value))


def shown(names, pages):
    """Those of ``names`` that a manual shows. The others are internals, which may change.

    A name is shown if a page has it in code, and a member if one page has both it and its owner.
    A method or a constructor is held only if the manual calls it.
    """
    code = [" ".join(re.findall(r"(?s)```.*?```|`[^`]+`", page.read_text())) for page in pages]

    def pages_with(name):
        owner, _, last = re.sub(r"\(\)|\[\d\]", "", name).rpartition(".")
        if not owner or owner in MODULES:
            return [text for text in code if re.search(rf"\b{RETURNED_BY.get(last, last)}\b", text)]
        if last.startswith("__"):  # An operator is used without being named.
            return pages_with(owner)
        word = rf"\b{last}\b" if names.get(name) is None else rf"\.{last}\b|\b{last}\("
        return [text for text in pages_with(owner) if re.search(word, text)]

    def is_constructed(name):
        last = name.rpartition(".")[2]
        return not last[:1].isupper() or any(re.search(rf"\b{last}\(", text) for text in code)

    return {
        name: parameters if is_constructed(name) else None
        for name, parameters in names.items()
        if pages_with(name)
    }


def flags(command=None, words="charm-jax"):
    """Every command, and under each its flags in every spelling and its arguments by position."""
    command = command or typer.main.get_command(app)
    found, position = {words: None}, 0
    for parameter in command.params:
        spellings = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            position += 1
            spellings = [f"argument {position}"]
        for spelling in spellings:
            found[f"{words} {spelling}"] = {
                "takes_value": not getattr(parameter, "is_flag", False),
                "repeats": bool(parameter.multiple) or parameter.nargs == -1,
                "required": parameter.required,
                "default": None if parameter.default is None else str(parameter.default),
            }
    for name, child in getattr(command, "commands", {}).items():
        found |= flags(child, f"{words} {name}")
    return found


def forwarded():
    """The keywords that pass through a ``**options``, with their defaults."""

    def defaults(function, without):
        items = inspect.signature(function).parameters.items()
        return {name: parameter.default for name, parameter in items if name not in without}

    from_flax = ("query", "key", "value", "mask", "dropout_rate", "dropout_rng", "return_residual")
    return {
        "attention": defaults(charm_jax.dot_product_attention, from_flax),
        "model": defaults(type(charm_models.GPT(tiny_config()).parallel), ["mesh"]),
        "topology": dataclasses.asdict(charm_jax.Topology.preset("h100")),
    }


def record(folder):
    source = Path(charm_jax.__file__).parents[1]
    (folder / "examples").mkdir(parents=True)
    for page in manual.pages(source):
        if text := manual.examples(page):
            (folder / "examples" / f"{page.stem}.txt").write_text(text)
    public = shown(names(), manual.pages(source))
    for name, table in {"names": public, "flags": flags(), "forwarded": forwarded()}.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
