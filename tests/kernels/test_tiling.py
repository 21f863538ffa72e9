"""GE's cases 13 to 21, and tiling inside lowered graphs."""

import re
import struct

import numpy as np
import pytest

import asyncgert as ag
from asyncgert import ops
from asyncgert.kernels import tiling as kernels
from asyncgert.kernels.cache import TilingCache, cache_key, data_dependency
from asyncgert.kernels.memcheck import tiling_append_dfx_info
from asyncgert.ops import TensorSpec, Tiling
from asyncgert.ops.rule import DeviceOperator, DeviceRule
from tests.lowering.support import Watcher, floats, own_operators, serve, types  # noqa: F401

pytestmark = pytest.mark.usefixtures("own_operators")


def spec(*shape, dtype="float32"):
    return TensorSpec(shape, np.dtype(dtype))


def tiler(function, inputs=1):
    rule = DeviceRule(shape=lambda op, x, *rest: x, tiling=function)
    return kernels.Tiler(
        DeviceOperator("op", ops.OpSpec("T", 1, {}, (True,) * inputs), None, rule), ag.DeviceProfile()
    )


async def tiled(result, x=None):
    return await kernels.tiling(tiler(lambda context: result), x or spec(2), x or spec(2))


def refuse(context):
    raise NotImplementedError("no such shape")


async def test_case_13_workspaces_are_aligned():
    assert (await tiled(Tiling(workspaces=[100, 600, 512]))).tiling.workspaces == (512, 1024, 512)


@pytest.mark.parametrize(
    "result", [Tiling(workspaces=[1] * 17), Tiling(workspaces=[2**63 - 1]), Tiling(0), None]
)
async def test_an_impossible_tiling_fails_even_if_fallible(result):
    with pytest.raises(ag.KernelError, match="tiling function of <T 'op'>"):
        await kernels.fallible_tiling(tiler(lambda context: result), spec(2), spec(2))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("block_dim", 2.0),
        ("block_dim", None),
        ("key", "fast"),
        ("data", 5),
        ("data", np.int64(5)),
        ("data", "text"),
        ("workspaces", 512),
        ("workspaces", [0.5]),
    ],
)
async def test_a_tiling_field_of_the_wrong_type_is_named(field, value):
    with pytest.raises(ag.KernelError, match=f"<T 'op'> must give .* as {field}, not"):
        await tiled(Tiling(**{field: value}))


async def test_a_tiling_may_be_made_of_numpy_values():
    args = await tiled(Tiling(np.int64(2), np.int32(7), np.uint8([1, 2]), workspaces=np.array([1, 513])))
    assert str(args) == "tiling key 7, block dim 2, tiling data 0102"
    assert args.tiling.workspaces == (512, 1024)


async def test_case_14_compile_time_workspaces_lie_under_tilings():
    args = kernels.LaunchArgs(None, (), (), Tiling(workspaces=[1, 2]), 0, 1)
    assert (await kernels.tiling_append_workspace(args, [3, 4, 5])).tiling.workspaces == (1, 2, 5)
    assert (await kernels.tiling_append_workspace(args, [-1] * 3)).tiling.workspaces == (1, 2, 0)
    with pytest.raises(ag.KernelError, match="2 workspaces"):
        await kernels.tiling_append_workspace(args, [3])


async def test_case_15_fallible_tiling_reports_what_plain_tiling_raises():
    assert (await kernels.fallible_tiling(tiler(refuse), spec(2), spec(2)))[1] == 1
    assert (await kernels.fallible_tiling(tiler(lambda context: Tiling()), spec(2), spec(2)))[1] == 0
    with pytest.raises(NotImplementedError, match="no such shape"):
        await kernels.tiling(tiler(refuse), spec(2), spec(2))


@pytest.mark.parametrize(("original_size", "offset", "total"), [(20, 20, 60), (0, 8, 48)])
async def test_case_16_memcheck_appends_the_sizes(original_size, offset, total):
    x = spec(1, 16, 256, dtype="float16")
    args = kernels.LaunchArgs(None, (x,), (x,), Tiling(data=b"abcd", workspaces=[1, 2]), 0, 1)
    args = await tiling_append_dfx_info(args, original_size)
    assert len(args.tiling.data) == total and args.tiling.data.startswith(b"abcd")
    assert struct.unpack_from("<5q", args.tiling.data, offset) == (8224, 8224, 1, 2, 1)
    assert args.record == (8224, 8224, 1, 2, 3, 1, 16, 256, 0)
    with pytest.raises(ag.KernelError, match="_ori_op_para_size"):
        await tiling_append_dfx_info(args, 2)


def test_case_17_the_least_recently_used_go_together():
    cache = TilingCache(capacity=6, evict=4)
    for key in range(6):
        cache.add(key, key)
    cache.get(0)
    cache.add(6, 6)
    assert [cache.get(key) for key in (1, 2, 3, 4, 0, 6)] == [None] * 4 + [0, 6]
    cache.add(7, 7)
    assert [cache.get(key) for key in (5, 6, 7)] == [5, 6, 7]

    default = TilingCache()
    for key in range(121):
        default.add(key, key)
    assert len(default) == 113


def test_case_18_adding_again_replaces_nothing():
    cache = TilingCache()
    for tiling_key in range(4):
        cache.add(cache_key([spec(4, 256)], 0), Tiling(key=tiling_key))
        assert cache.get(cache_key([spec(4, 256)], 0)).key == 0


async def test_case_19_only_small_values_on_the_host_make_a_key():
    """A key is a tuple and not GE's 25 bytes, and it includes the dtype."""
    assert cache_key([np.int8([7])], 1) == (((1,), np.dtype("int8")), b"\7")
    assert cache_key([np.int8([7])], 0) == cache_key([np.int8([8])], 0) != cache_key([np.uint8([8])], 0)
    assert cache_key([np.zeros(8193, np.int8)], 1) is None
    async with ag.Device() as device:
        assert cache_key([device.alloc(1, "int8")], 1) is None


def test_case_20_the_dependency_mask():
    """None stands for GE's pair of "not cacheable" and a mask of 0."""
    assert (data_dependency(3, [0, 2]), data_dependency(65, [0, 64]), data_dependency(65, [])) == (5, None, 0)


async def test_case_21_a_hit_skips_the_function_and_a_failure_is_not_stored():
    fields = {"key": 1234, "block_dim": 16, "cond": 1, "atomic_clean": False, "local_memory": 1024}
    results = [Tiling(), Tiling(workspaces=[0, 1, 2, 3], **fields)]
    specs, cached, failing = (
        [spec(2, 3), spec(3, 4), spec(2, 4)],
        tiler(lambda _: results.pop(), 2),
        tiler(refuse, 2),
    )
    for _ in range(2):
        assert (await kernels.tiling(cached, *specs)).tiling == Tiling(
            workspaces=(0, 512, 512, 512), **fields
        )
    with pytest.raises(NotImplementedError):
        await kernels.tiling(failing, *specs)
    await kernels.fallible_tiling(failing, *specs)
    assert (len(results), len(cached.cache), len(failing.cache)) == (1, 1, 0)


def doubling(attrs=None, nodes=1, **rule):
    ops.operator("Double", domain="test")(lambda x, /: x + x)
    ops.on_device("Double", domain="test", shape=lambda op, x: x, **rule)
    model = ag.ComputeGraph()
    x = model.input("x", "float32", ("n",))
    for _ in range(nodes):
        x = model.op("Double", x, domain="test", attrs=attrs)
    model.output("y", x)
    return model


@pytest.mark.parametrize(
    ("flops", "block_dim", "expected"),
    [(0, 1, 3 + 800 / 25), (0, 2, 3 + 800 / 50), (4000, 2, 203), (4000, 9, 103)],
)
async def test_a_duration_is_the_overhead_plus_the_larger_of_arithmetic_and_traffic(
    flops, block_dim, expected
):
    model = doubling(flops=lambda _: flops, tiling=lambda _: Tiling(block_dim, atomic_clean=False))
    device = ag.Device(ag.DeviceProfile(cores=4, core_flops=10, memory_bandwidth=100, launch_overhead=3))
    _, watcher = await serve(ag.lower(model, "device"), [{"x": floats(100)}], device)
    [launch] = watcher.launches().values()
    assert launch.end - launch.start == pytest.approx(expected)


async def test_a_failed_tiling_takes_the_other_branch_in_that_run_alone():
    blocks = []

    def block(work, index):
        blocks.append(index)
        work.outputs[0][index::2] += 2 * work.inputs[0][index::2]  # right only after the atomic clean

    model = doubling(
        fallible=True, block=block, tiling=lambda c: refuse(c) if c.inputs[0].size % 2 else Tiling(2)
    )
    graph = ag.lower(model, "device", memcheck=True)
    assert [types(graph.main)[type] for type in ("FallibleTiling", "If", "AicpuLaunchKernel")] == [1, 1, 1]
    results, _ = await serve(graph, [{"x": floats(n)} for n in (3, 4, 5)])
    assert [result["y"].tolist() for result in results] == [(2 * floats(n)).tolist() for n in (3, 4, 5)]
    assert blocks == [0, 1]


async def test_workspaces_are_allocated_and_compile_info_is_parsed_once():
    parsed, tilings, sizes = [], [], []

    def tile(context):
        tilings.append((context.inputs[0].shape, context.deterministic))
        return Tiling(workspaces=[context.compile_info])

    model = doubling(
        {"_compile_info_json": "700", "_workspace_bytes": [-1, 4096]},
        parse=lambda text: parsed.append(text) or int(text),
        tiling=tile,
        block=lambda work, index: sizes.append([workspace.nbytes for workspace in work.workspaces]),
    )
    device = ag.Device()
    await serve(ag.lower(model, "device", deterministic=True), [{"x": floats(n)} for n in (1, 2, 1)], device)
    assert (parsed, sorted(tilings)) == (["700"], [((1,), True), ((2,), True)])
    assert sizes == [[1024, 4096]] * 3 and device.usage().memory.peak_allocated >= 5120 + 1024


async def test_bad_compile_info_and_a_rule_that_disagrees_with_the_body_are_named():
    with pytest.raises(ag.ModelError, match=r"'Double'.*'_compile_info_json'"):
        await serve(ag.lower(doubling({"_compile_info_json": "{"}), "device"), [])
    model = doubling()
    ops.on_device("Double", domain="test", shape=lambda op, x: spec(3, *x.shape))
    with pytest.raises(ag.DeviceError, match=r"gave float32\[2\], but its shape rule said float32\[3, 2\]"):
        await serve(ag.lower(model, "device"), [{"x": floats(2)}])


@pytest.mark.parametrize("versions", [["v3"], ["v4"], ["v3", "v4"]])
async def test_legacy_tiling_is_adapted_and_never_cached_and_v4_wins(versions):
    parsed, called, seen = [], [], []

    def legacy(version):
        def tile(context, compile_info, run_info):
            called.append((version, compile_info))
            run_info.tiling_key, run_info.block_dim = 9, 2
            run_info.tiling_data.write(b"old")
            run_info.workspaces.append(1)
            return context.inputs[0].size > 0

        return ops.LegacyTiling(lambda text: parsed.append(text) or text.upper(), tile)

    rule = {f"tiling_{version}": legacy(version) for version in versions}
    model = doubling(
        {"_compile_info_json": "x"}, nodes=2, block=lambda work, _: seen.append(work.tiling), **rule
    )
    await serve(ag.lower(model, "device"), [{"x": floats(2)}] * 2)
    assert (parsed, called) == (["x"], [(versions[-1], "X")] * 4)
    assert seen == [Tiling(2, 9, b"old", workspaces=(512,))] * 8
    with pytest.raises(ag.KernelError, match="returned False"):
        await serve(ag.lower(model, "device"), [{"x": floats(0)}])


async def test_a_value_input_is_part_of_the_key_and_is_copied():
    model = ag.ComputeGraph()
    x, axes = model.input("x", "float32", (2, 2)), model.input("axes", "int64", (1,))
    model.output("y", model.op("ReduceMax", x, axes))
    feeds = {"x": floats(2, 2), "axes": np.zeros(1, np.int64)}
    async with ag.Session(device=ag.Device()) as session:
        executor = await session.load(ag.lower(model, "device"))
        for axis in 0, 1, 0:
            feeds["axes"][0] = axis
            assert ((await executor.run(feeds))["y"] == feeds["x"].max(axis, keepdims=True)).all()
            feeds["axes"][0] = 5
            feeds["axes"] = feeds["axes"].copy()


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must give 1 TensorSpec"),
        ((2,), "must give 1 TensorSpec"),
        ([], "must give 1 TensorSpec"),
        (spec(2, dtype=object), "no Python objects"),
        (spec(2, dtype=[("field", object)]), "no Python objects"),
        (spec(-1, -2), "negative dimension"),
    ],
)
async def test_a_shape_that_the_device_cannot_hold_fails_the_run_on_the_host(result, message, trusted):
    model = doubling()
    ops.on_device("Double", domain="test", shape=lambda op, x: result)
    graph = ag.lower(model, "device", trust_shape_on_out_tensor=trusted)
    with pytest.raises(ag.Error, match=f"<Double 'Double'>.*{message}"):
        await serve(graph, [{"x": floats(2)}], out={"y": np.empty(2, np.float32)} if trusted else None)


async def never_awaited(*args):
    pass


@pytest.mark.parametrize("function", [never_awaited, 3])
@pytest.mark.parametrize("field", ["tiling", "block", "launch", "cache_key"])
def test_a_rule_is_made_of_plain_functions(field, function):
    with pytest.raises(ag.ModelError, match=f"'{field}' of 'Double' must be a plain function"):
        doubling(**{field: function})


async def in_turn(model, arrays, device=None, **options):
    async with ag.Session(device=device or ag.Device(check=True)) as session:
        executor = await session.load(ag.lower(model, "device", **options))
        results = [(await executor.run({"x": x}))["y"] for x in arrays]
        assert not session.device.findings
    return results


@pytest.mark.parametrize(("given", "seen"), [(False, (False, 0)), (np.True_, (True, 1)), (2, (True, 2))])
async def test_a_tiling_function_sees_the_deterministic_level(given, seen):
    contexts = []
    await in_turn(doubling(tiling=lambda c: contexts.append(c) or Tiling()), [floats(1)], deterministic=given)
    assert [(c.deterministic, c.deterministic_level) for c in contexts] == [seen]
    with pytest.raises(ag.ModelError, match="level from 0 to 2, not 3"):
        ag.lower(doubling(), "device", deterministic=3)


@pytest.mark.parametrize("inner", [1, 3])
@pytest.mark.parametrize("type", ["ReduceSum", "ReduceMean"])
async def test_only_at_level_2_does_a_row_keep_its_bits_whatever_the_batch_and_the_cores(type, inner):
    model, x = ag.ComputeGraph(), floats(9, 70_000, inner)
    model.output("y", model.op(type, model.input("x", "float32"), [1]))

    async def first_rows(level):
        devices = [ag.Device(ag.DeviceProfile(cores=cores), check=True) for cores in (1, 3, 8)]
        runs = [await in_turn(model, [x[:1], x[:2], x], device, deterministic=level) for device in devices]
        return {result[0].tobytes() for results in runs for result in results}

    assert len(await first_rows(1)) > 1
    [bits] = await first_rows(2)
    exact = x[0].sum(0, np.float64) / (70_000 if type == "ReduceMean" else 1)
    np.testing.assert_allclose(np.frombuffer(bits, np.float32), exact, rtol=1e-3)


@pytest.mark.parametrize(
    ("rule", "tiled_for"),
    [
        ({}, [2, 4, 3]),
        ({"cache_key": lambda op, x: x.size % 2}, [2, 3]),
        ({"cache_key": lambda op, x: None if x.size == 2 else 0}, [2, 4, 2]),
        ({"cache_key": lambda op, x: 0, "cacheable": False}, [2, 4, 3, 2]),
    ],
)
async def test_a_cache_key_says_which_shapes_share_a_tiling(rule, tiled_for):
    sizes, arrays = [], [floats(n) for n in (2, 4, 3, 2)]
    model = doubling(tiling=lambda context: sizes.append(context.inputs[0].size) or Tiling(), **rule)
    results = await in_turn(model, arrays, memcheck=True)
    assert [result.tolist() for result in results] == [(2 * x).tolist() for x in arrays]
    assert sizes == tiled_for


async def test_a_cache_key_may_tell_equal_shapes_apart_and_keeps_no_failure():
    keys, used, outcomes = ["a", "a", "b", "a"], [], [Tiling(key=2), Tiling(key=1), None]
    model = doubling(
        cache_key=lambda op, x: keys.pop(0),
        tiling=lambda context: outcomes.pop() or refuse(context),
        block=lambda work, _: used.append(work.tiling.key),
        fallible=True,
    )
    await in_turn(model, [floats(2)] * 4)
    assert used == [1, 2, 1]
    with pytest.raises(ag.KernelError, match=r"cache_key of <Double 'Double'> must give a hashable.*\[2\]"):
        await in_turn(doubling(cache_key=lambda op, x: list(x.shape)), [floats(2)])


async def test_overlapping_runs_share_one_argument_block_and_each_has_its_own_memory():
    seen = []

    def block(work, index):
        seen.append((work.tiling, work.outputs[0].ctypes.data))
        work.outputs[0][...] = 2 * work.inputs[0]

    model, arrays = doubling({"_workspace_bytes": [8]}, block=block), [floats(4, seed=n) for n in range(3)]
    results, _ = await serve(ag.lower(model, "device", memcheck=True), [{"x": x} for x in arrays])
    assert [result["y"].tolist() for result in results] == [(2 * x).tolist() for x in arrays]
    assert (len({id(tiling) for tiling, _ in seen}), len({address for _, address in seen})) == (1, 3)


async def test_a_failed_launch_shows_the_addresses_of_its_own_run():
    launches = []

    def launch(context):
        launches.append([getattr(x, "allocation", None) for x in (*context.inputs, *context.outputs)])
        context.enqueue()

    device, graph = ag.Device(), ag.lower(doubling(launch=launch), "device")
    async with ag.Session(device=device) as session:
        for out in None, {"y": np.empty(2, np.float32)}:
            device.inject.launch_failure("Double")
            with pytest.raises(ag.DeviceError) as caught:
                await session.run(graph, {"x": floats(2)}, out=out)
            shown = re.search(r"addresses \[(.*)\]", str(caught.value))[1].split(", ")
            assert shown == [hex(each.address) if each else "host" for each in launches[-1]]
    assert launches[0][0].address != launches[0][1].address and launches[1][1] is None


async def test_an_operators_own_launch_may_enqueue_its_arguments_on_other_buffers():
    def twice(context, nbytes=8):
        between = context.stream.device.alloc(nbytes, "uint8", context.stream)
        context.enqueue(outputs=[between])
        context.enqueue(inputs=[between])
        context.stream.device.free(between)

    [result] = await in_turn(doubling(launch=twice), [floats(2)], memcheck=True)
    assert result.tolist() == (4 * floats(2)).tolist()
    with pytest.raises(ag.KernelError, match=r"argument 1 .* has 4 bytes, but the launch uses 8"):
        await in_turn(doubling(launch=lambda context: twice(context, 4)), [floats(2)], memcheck=True)
    with pytest.raises(ag.KernelError, match="takes 1 input and 1 output buffers, not 0 and 1"):
        await in_turn(doubling(launch=lambda context: context.enqueue([])), [floats(2)])
    with pytest.raises(ag.KernelError, match=r"not <Buffer .* and 1; pass a list of each"):
        await in_turn(doubling(launch=lambda context: context.enqueue(*context.inputs)), [floats(2)])


def test_a_key_of_none_finds_nothing_though_numpy_takes_it_for_float64():
    cache = TilingCache()
    cache.add(np.dtype("float64"), Tiling())
    assert cache.get(None) is None
