"""The counter on programs short enough to count by hand."""

import pytest
import step_budget
from step_budget import COLLECTIVES, HOST_COPIES, KERNELS, MATMULS, PASSES, PERMUTES

X, HOST_X = "bf16[4096,4096]{1,0}", "bf16[4096,4096]{1,0:S(5)}"
BYTES, MATMUL = 2 * 4096**2, 2 * 4096**3 / 700e12
PASS = 2 * BYTES / 2.7e12 + 3e-6
DOT = f"%dot = {X} dot(%x, %x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
NEGATE = f"%negate = {X} negate(%x)"


def computation(header, *lines):
    body = "".join(f"  {line}\n" for line in (f"%x = {X} parameter(0)", *lines))
    return f"{header} (x: {X}) -> {X} {{\n{body}}}\n\n"


def rows(*entry, callees="", kernels=(0, 0)):
    text = callees + computation("ENTRY %main", *entry)
    return pytest.approx(dict(+step_budget.by_row(step_budget.count(text, *kernels))))


def permute(name, pair):
    pairs = f"source_target_pairs={{{{{pair}}}}}"
    return (
        f"%{name} = ({X}, {X}) collective-permute-start(%x), {pairs}",
        f"%{name}.done = {X} collective-permute-done(%{name})",
    )


def test_a_transfer_is_hidden_only_by_what_runs_before_its_end_and_transfers_queue():
    (start, done), (near_start, near_done) = permute("far", "7,8"), permute("near", "0,7")
    far, near = BYTES / 42.5e9, BYTES / 365e9
    assert rows(start, done, DOT) == {PERMUTES: far, MATMULS: MATMUL}
    assert rows(start, DOT, done) == {PERMUTES: far - MATMUL, MATMULS: MATMUL}
    assert rows(near_start, DOT, near_done) == {MATMULS: MATMUL}
    assert rows(start, near_start, near_done, done) == {PERMUTES: far + near}


def test_a_reduce_scatter_between_nodes_shares_the_uplinks():
    scatter = "%sum = bf16[256,4096]{1,0} reduce-scatter(%x), replica_groups=[1,16]<=[16]"
    assert rows(scatter) == {COLLECTIVES: BYTES * 15 / 16 / 8 / 42.5e9}


def test_a_loop_repeats_and_a_conditional_takes_its_slowest_branch():
    branch = f"%either = {X} conditional(%x, %x, %x), branch_computations={{%fast, %slow}}"
    callees = computation("%fast", NEGATE) + computation("%slow", DOT, NEGATE)
    callees += computation("%body", branch)
    loop = f'%loop = {X} while(%x), body=%body, backend_config={{"known_trip_count":{{"n":"3"}}}}'
    assert rows(loop, callees=callees) == {MATMULS: 3 * MATMUL, PASSES: 3 * PASS}
    with pytest.raises(ValueError, match="no known trip count"):
        rows(f"%loop = {X} while(%x), body=%body", callees=callees)


def test_copies_to_the_host_and_back_take_its_link():
    out = f"%out = ({HOST_X}, {X}, u32[]) copy-start(%x)", f"%kept = {HOST_X} copy-done(%out)"
    back = f"%in = ({X}, {HOST_X}, u32[]) copy-start(%kept)", f"%back = {X} copy-done(%in)"
    exposed = 2 * BYTES / 50e9 - MATMUL
    assert rows(*out, back[0], DOT, back[1]) == {HOST_COPIES: exposed, MATMULS: MATMUL}


def test_a_passs_kernels_share_its_seconds_and_recomputing_costs_them_again():
    sources = ["attention_forward"] * 2 + ["attention_backward", "rematted_computation/attention"]
    call = 'custom-call(%x), custom_call_target="mosaic_gpu_v2", metadata'
    lines = [f'%k{i} = {X} {call}={{op_name="{source}"}}' for i, source in enumerate(sources)]
    assert rows(*lines, kernels=(2, 5)) == {KERNELS: 7, step_budget.RECOMPUTED_KERNELS: 2}
