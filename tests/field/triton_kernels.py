"""Tests of Triton's kernels. It is too large for `make test`, so only `make field` collects this file."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import rsqrt

import asyncgert as ag
from tests.frontends.torch.support import checked, clean, findings, kinds, lines


@triton.jit
def add_between(x, start, stop, amount, BLOCK: tl.constexpr = 32):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (at >= start) & (at < stop)
    tl.store(x + at, tl.load(x + at, mask=inside) + amount, mask=inside)


@triton.jit
def take(source, index, target):
    tl.store(target, tl.load(source + tl.load(index)))


@triton.jit
def count(total, lock):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.atomic_add(total + 1, 1.0)
    tl.atomic_xchg(lock, 0)


@triton.jit
def squared(x):
    return x * x


@triton.jit
def normalize(source, target, rows, eps, WIDTH: tl.constexpr):
    for row in range(rows):
        at = row.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
        x = tl.load(source + at)
        scale = rsqrt(squared(x.to(tl.float32)).sum() / WIDTH + eps.to(tl.float32))
        tl.store(target + at, x * scale.to(x.dtype) - 1)


def settled(*tensors):
    moved = [tensor.cuda() for tensor in tensors]
    torch.cuda.synchronize()
    return moved


def two_halves(split):
    [x], side = settled(torch.zeros(64)), torch.cuda.Stream()
    add_between[(2,)](x, 0, split, 1.0)
    with torch.cuda.stream(side):
        add_between[(2,)](x, 32, 64, 2.0, num_warps=8)
    torch.cuda.synchronize()
    return x.tolist()


def test_masks_keep_two_streams_apart():
    assert clean(two_halves, 32) == [1] * 32 + [2] * 32


def test_masks_that_overlap_race_on_just_those_bytes():
    [race] = findings(two_halves, 34)
    assert "bytes 128:136" in race.message and "'add_between'" in race.message
    assert lines(race) == [
        "add_between[(2,)](x, 0, split, 1.0)",
        "add_between[(2,)](x, 32, 64, 2.0, num_warps=8)",
    ]


def test_loads_are_reads_and_go_where_the_values_say():
    def program(overwritten):
        source, index, a, b = settled(torch.arange(4.0), torch.tensor([1]), torch.zeros(1), torch.zeros(1))
        take[(1,)](source[1:], index, a)
        with torch.cuda.stream(torch.cuda.Stream()):
            take[(1,)](source[1:], index, b)
            source[overwritten].zero_()
        return a.item()

    assert clean(program, 1) == 2
    assert kinds(program, 2) == ["race"]


def test_atomics_write():
    def program(read):
        total, lock = settled(torch.zeros(2), torch.zeros(1, dtype=torch.int32))
        count[(2, 3)](total, lock)
        with torch.cuda.stream(torch.cuda.Stream()):
            total[read].clone()
        return total.tolist()

    assert clean(program, 0) == [0, 6]
    assert kinds(program, 1) == ["race"]


@triton.jit
def fill_by_block_pointer(x, rows):
    block = tl.make_block_ptr(x, (rows, 4), (4, 1), (0, 0), (4, 4), (1, 0))
    tl.store(block, tl.load(block, boundary_check=(0,)) + 1, boundary_check=(0,))


@triton.jit
def fill_by_descriptor(rows):
    rows.store([0, 0], rows.load([0, 0]) + 1)


@pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
@pytest.mark.parametrize("way", ["block pointer", "descriptor"])
def test_blocks_end_at_their_bounds(way):
    def program(rows):
        [x] = settled(torch.zeros(4, 4))
        if way == "block pointer":
            fill_by_block_pointer[(1,)](x, rows)
        else:
            from triton.tools.tensor_descriptor import TensorDescriptor

            fill_by_descriptor[(1,)](TensorDescriptor(x, [rows, 4], [4, 1], [4, 4]))
        with torch.cuda.stream(torch.cuda.Stream()):
            x[3].clone()
        return x.sum().item()

    assert clean(program, 3) == 12
    assert kinds(program, 4) == ["race"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_values_are_torchs(dtype):
    x = torch.randn(3, 8, generator=torch.Generator().manual_seed(0)).to(dtype)

    def program():
        source, target = settled(x, torch.empty_like(x))
        normalize[(1,)](source, target, 3, 1e-5, 8)
        return target.cpu()

    scale = (x.float().square().mean(1, keepdim=True) + 1e-5).rsqrt()
    torch.testing.assert_close(clean(program), x * scale.to(dtype) - 1)


def test_autotune_and_heuristics_launch_once_and_remember_nothing():
    configs = [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64})]
    kernel = triton.heuristics({"stop": lambda args: args["x"].numel()})(add_between)
    kernel = triton.autotune(configs, key=["start"])(kernel)

    def program():
        x = torch.zeros(40, device="cuda")
        kernel[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](x, start=0, amount=1.0)
        return x.tolist()

    report, result = checked(program)
    assert result == [1] * 40 and not kernel.cache
    assert [span.name for span in report.trace.spans].count("add_between") == 1


def test_a_backward_kernel_runs_on_the_stream_of_its_forward():
    class AddOne(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            add_between[(1,)](y := x.clone(), 0, 4, 1.0)
            return y

        @staticmethod
        def backward(ctx, gradient):
            add_between[(1,)](result := gradient.contiguous(), 0, 4, 2.0)
            return result

    def program():
        [x], side = settled(torch.zeros(4)), torch.cuda.Stream()
        with torch.cuda.stream(side):
            total = AddOne.apply(x.requires_grad_()).sum()
        torch.cuda.synchronize()
        total.backward()
        torch.cuda.synchronize()
        return x.grad.tolist()

    report, gradient = checked(program)
    assert gradient == [3] * 4 and not report.findings
    assert [span.track for span in report.trace.spans if span.name == "add_between"] == ["side", "side"]


def test_a_replay_runs_the_kernel_again_on_other_bytes():
    def program(overwritten):
        source, index, total = settled(torch.arange(4.0), torch.tensor([0]), torch.zeros(1))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            take[(1,)](source, index, taken := torch.empty(1, device="cuda"))
            add_between[(1,)](total, 0, 1, 1.0)
            total += taken
            del taken
        assert total.item() == 0
        for position in 1, 2:
            torch.cuda.synchronize()
            index.fill_(position)
            graph.replay()
        with torch.cuda.stream(torch.cuda.Stream()):
            source[overwritten].zero_()
        return total.item()

    assert clean(program, 0) == 5
    assert kinds(program, 2) == ["race"]


def test_in_a_custom_operator_it_only_computes():
    @torch.library.triton_op("test_triton::plus_one", mutates_args=())
    def plus_one(x: torch.Tensor) -> torch.Tensor:
        torch.library.wrap_triton(add_between)[(1,)](y := x.clone(), 0, 4, 1.0)
        return y

    def program():
        x = plus_one(torch.zeros(4, device="cuda"))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x.copy_(plus_one(x))
        graph.replay()
        assert x.tolist() == [2] * 4

    report = ag.check_torch(program)
    assert not report.findings and all("custom operator" in entry for entry in report.unchecked)


def test_a_graph_does_not_keep_its_kernels_tensors():
    def program():
        [x] = settled(torch.zeros(4))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            add_between[(1,)](x, 0, 4, 1.0)
        del x
        graph.replay()

    assert kinds(program) == ["use-after-free"]


def test_an_access_outside_its_tensors_is_listed_and_left_out():
    def program():
        source, index, target = settled(torch.ones(4), torch.tensor([1 << 44]), torch.ones(1))
        take[(1,)](source, index, target)
        add_between[(1,)](source, 0, 5, 1.0)
        assert (target.item(), source.tolist()) == (0, [2] * 4)

    unchecked = ag.check_torch(program).unchecked
    assert [entry.split()[1] for entry in unchecked] == ["load", "load", "store"]


def test_a_table_of_pointers_is_followed():
    @triton.jit
    def through(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 7.0)

    def program():
        [x] = settled(torch.zeros(1))
        through[(1,)](torch.tensor([x.data_ptr()], device="cuda"))
        with torch.cuda.stream(torch.cuda.Stream()):
            assert x.item() == 7

    assert [finding.kind for finding in ag.check_torch(program).findings] == ["race"]


def test_what_cannot_run_is_refused_and_triton_is_put_back():
    @triton.jit
    def in_assembly(x):
        tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.float32, True, 1)

    def state():
        parts = (
            tl,
            tl.core,
            tl.tensor,
            tl.math,
            triton.JITFunction,
            triton.runtime.driver,
            sys.modules[__name__],
        )
        return [dict(vars(part)) for part in parts]

    before = state()
    with pytest.raises(
        ag.UnsupportedError, match=r"'in_assembly'.*triton_kernels.py:\d+.*inline_asm.*torch_launch"
    ):
        ag.check_torch(lambda: in_assembly[(1,)](torch.ones(1, device="cuda")))
    with pytest.raises(ag.DeviceArgumentError, match="ordinary CPU memory"):
        ag.check_torch(lambda: in_assembly[(1,)](torch.ones(1)))
    assert state() == before


def test_shapes_only_finds_the_same_race(monkeypatch):
    monkeypatch.setattr("asyncgert.frontends.torch.shapes_only.LARGE", 64)
    assert not ag.check_torch(lambda: two_halves(32), shapes_only=True).findings
    report = ag.check_torch(lambda: two_halves(34), shapes_only=True)
    assert list(map(str, report.findings)) == list(map(str, findings(two_halves, 34)))
    assert any("`add_between`" in entry for entry in report.unchecked)


LATE_IMPORT = """
import os, sys
sys.modules["triton"] = None  # torch's own modules import it if they can
import asyncgert as ag, asyncgert.frontends.torch.running, torch
del sys.modules["triton"]
ag.check_torch(lambda: torch.ones(1, device="cuda"))
assert "triton" not in sys.modules
os.environ["TRITON_INTERPRET"] = "1"

def program():
    from tests.field.triton_kernels import two_halves
    two_halves(34)

assert len(ag.check_torch(program).findings) == 1
"""


def test_triton_is_left_for_the_program_to_import_even_in_its_interpreting_mode(pytestconfig):
    subprocess.run([sys.executable, "-c", LATE_IMPORT], check=True, cwd=pytestconfig.rootpath, timeout=300)
