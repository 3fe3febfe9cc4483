import pytest

TINY = "--mesh seq=2 --batch 1 --length 8 --heads 2 --head-dim 4"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan --schedule rign", "unknown schedule 'rign'"),
        ("plan --topology nowhere.toml", "nowhere.toml is no file and no preset"),
        ("plan --devices 12", "group_size 8 does not divide the 12 devices"),
        ("plan --devices 0", "devices is 0"),
        ("plan --length 4k", "--length 4k: give whole numbers"),
        ("plan --heads 12 --kv-heads 5", "key heads that divides 12"),
        ("plan --window 1,2,3", "--window 1,2,3"),
        ("plan --memory-limit 10", "no schedule fits"),
        ("plan --plot missing/p.png", "missing/p.png can't be written"),
        ("plan --plot p.gif", "end it in .png"),
        ("plan --batch 1,2 --trace t.json", "one shape"),
        ("plan --colour", "--colour"),
        (f"bench attention {TINY} --schedule ring,nope", "unknown schedule 'nope'"),
        (f"bench attention {TINY} --dtype int8", "int8"),
        (f"bench attention {TINY} --implementation pallas", "pallas"),
        ("bench attention --mesh seq=2,data=2 --batch 3", "--batch 3"),
        ("bench attention --mesh sequence=2", "sequence=2"),
        ("bench attention --preset paper --mesh seq=4", "16 or 32 devices"),
        ("bench attention --preset paper --batch 2", "drop the preset"),
        ("bench attention --mbit 10", "add --emulate"),
        ("bench attention --emulate 1x4", "at least 2 nodes"),
        ("bench attention --emulate 2x2 --uplink rack", "--uplink rack"),
        ("bench attention --emulate 2x2 --slurm", "starts its own processes"),
        ("bench kernel --contenders cudnn", "needs a GPU"),
        ("bench kernel --layout zigzag", "--layout zigzag"),
        ("bench kernel --tune", "run it on an Ampere, Ada or Hopper GPU"),
        ("bench kernel --decode --window 4", "drop --window"),
        ("doctor --only kernels", "--only kernels is unknown"),
        ("bench matmul --tensor-mode fast", "--tensor-mode fast"),
        ("bench matmul --mesh tensor=4 --tokens 10", "--tokens 10"),
        ("bench train --model huge", "huge"),
        ("doctor --save-topology missing/t.toml", "missing/t.toml can't be written"),
    ],
)
def test_a_mistake_gets_one_line(command, line, message):
    status, out, errors = command(line)
    assert (status, out) == (2, "")
    assert message in errors and errors.count("\n") == 1
