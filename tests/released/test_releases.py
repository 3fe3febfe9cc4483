"""A program or a command line that follows any release's manual still works. Additions are fine.

Each folder here was recorded from a release's own source: the names that its README and manual
show, its flags, and its examples. To add the next one, list its commit in `RELEASES` and any new
public module in `record.MODULES`, then run from the repository's root::

    src=$(mktemp -d) && git archive COMMIT | tar -x -C $src
    PYTHONPATH=$src:$src/models:$src/scripts:tests/support \\
        python tests/released/record.py tests/released/COMMIT
"""

import dataclasses
import json
from pathlib import Path

import charm_models
import manual
import pytest
from released import record

import charm_jax

RELEASES = [Path(__file__).with_name(commit) for commit in ("6ed04bf", "240bb29")]
# Their defaults now depend on the run, and CHANGELOG.md says how to get the old ones.
NEW_DEFAULTS = {
    f"charm-jax train --{flag}" for flag in ("length", "steps", "warmup-steps", "remat", "no-remat")
}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def load(release, name):
    return json.loads((release / f"{name}.json").read_text())


def broken_calls(then, now):
    """How a call that fitted the parameters ``then`` could fail or change under those ``now``."""
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}
    for place, (name, kind, default) in enumerate(then):
        if kind == "VAR_KEYWORD":
            continue  # It has no name to hold; `test_forwarded_keywords` holds what it took.
        if name not in places:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = places.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} became {new_kind}"
        elif kind != "KEYWORD_ONLY" and new_place != place:
            yield f"{name} moved from place {place} to {new_place}"
        if default not in (None, new_default):
            yield f"{name}'s default went from {default} to {new_default}"
    for name, (_, kind, default) in places.items():
        if default is None and not kind.startswith("VAR"):
            yield f"{name} is new and has no default"


@pytest.mark.parametrize(
    ("now", "faults"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, d=0, b=1, c=2: 0, ["b moved from place 1 to 2"]),
        (lambda a, *, b=1, c=2: 0, ["b became KEYWORD_ONLY"]),
        (lambda a, b=1, *, c=3: 0, ["c's default went from 2 to 3"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and has no default"]),
    ],
)
def test_what_counts_as_a_break(now, faults):
    then = record.parameters(lambda a, b=1, *, c=2: 0)
    assert list(broken_calls(then, record.parameters(now))) == faults


@each_release
def test_names_and_arguments(release):
    now, faults = record.names(), []
    for name, then in load(release, "names").items():
        if name not in now:
            faults.append(f"{name} is gone")
        elif then is not None and now[name] is None:
            faults.append(f"{name} can't be called")
        elif then is not None:
            faults += (f"{name}: {fault}" for fault in broken_calls(then, now[name]))
    assert not faults, "\n".join(faults)


@each_release
def test_forwarded_keywords(release, tmp_path):
    attention, model, topology = load(release, "forwarded").values()
    assert callable(charm_jax.flax.attention_fn(**attention))
    cluster = charm_jax.Topology.preset("l20", **topology)
    assert topology.items() <= dataclasses.asdict(cluster).items()
    config = record.tiny_config()
    gpt = charm_models.GPT(config, **model)
    # These two now default to auto, which gives the same results.
    pinned = {name: model[name] for name in ("tensor_mode", "remat")}
    assert gpt.parallel == charm_models.GPT(config, **pinned).parallel
    record.tiny_step(**model)
    charm_models.save_pretrained(gpt, tmp_path / "model")
    assert charm_models.from_pretrained(tmp_path / "model", **model).parallel == gpt.parallel


@each_release
def test_commands_and_flags(release):
    released, today, faults = load(release, "flags"), record.flags(), []
    for words, then in released.items():
        if words not in today:
            faults.append(f"{words} is gone")
        elif then and (
            (now := today[words])["takes_value"] != then["takes_value"]
            or now["repeats"] < then["repeats"]
            or now["required"] > then["required"]
            or (then["default"] not in (None, now["default"]) and words not in NEW_DEFAULTS)
        ):
            faults.append(f"{words} went from {then} to {now}")
    for words in today.keys() - released.keys():
        command = words.partition(" -")[0].partition(" argument")[0]
        if command in released and today[words]["required"]:
            faults.append(f"{words} is new and required")
    assert not faults, "\n".join(faults)


def changed_examples():
    """The released examples that no other test runs.

    ``test_docs.py`` runs those with which a page of today's manual begins, and a later release's
    script covers an earlier one that it begins with.
    """
    covered, scripts = [manual.examples(page) for page in manual.pages()], []
    for release in reversed(RELEASES):
        for script in sorted((release / "examples").iterdir()):
            if not any(text.startswith(script.read_text()) for text in covered):
                covered.append(script.read_text())
                scripts.append(pytest.param(script, id=f"{release.name}-{script.stem}"))
    return scripts


@pytest.mark.slow
@pytest.mark.parametrize("script", changed_examples())
def test_examples(script, tmp_path):
    manual.assert_runs(script.read_text(), tmp_path)
