"""The "nccl" and "hccl" backends: their values, their rules for streams and memory, and hangs."""

import inspect
import threading
import warnings
from datetime import timedelta
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

import asyncgert as ag
from tests.frontends.torch.ranked import clean_on_ranks, join, on_ranks
from tests.frontends.torch.support import lines

PROFILES = pytest.mark.parametrize("profile", ["cuda", "ascend"])


def the_finding(kind, fn, *args, **options):
    report = on_ranks(fn, *args, **options)
    assert [finding.kind for finding in report.findings] == [kind], str(report)
    return report.findings[0]


# Values


def every_collective(rank, size, device, **options):
    """What each leaves on this rank. Gloo has all of these."""
    results, root, generator = {}, size - 1, torch.Generator().manual_seed(rank)

    def new(*shape, dtype=torch.float32):
        return torch.randint(1, 9, shape, generator=generator).to(device, dtype)

    def several():
        return [new(2) for _ in range(size)]

    def note(name, work, result):
        if work is not None:
            work.wait()
        results[name] = [each.tolist() for each in result]

    for op in "SUM", "PRODUCT", "MIN", "MAX":
        note(op, dist.all_reduce(x := new(2, 3), getattr(ReduceOp, op), **options), x)
    for dtype in torch.bfloat16, torch.int64, torch.uint8, torch.complex64:
        note(dtype, dist.all_reduce(x := new(3, dtype=dtype), **options), x)
    note("scalar", dist.all_reduce(x := new(), **options), [x])
    note("empty", dist.all_reduce(x := new(0), **options), x)
    note("slice", dist.all_reduce((x := new(6))[2:4], **options), x)
    note("reduce", dist.reduce(x := new(3), root, **options), x if rank == root else [])
    note("broadcast", dist.broadcast(x := new(3), root, **options), x)
    note("all_gather", dist.all_gather(x := several(), new(2), **options), x)
    note("into one", dist.all_gather_into_tensor(x := new(2 * size), new(2), **options), x)
    note("in place", dist.all_gather_into_tensor(x := new(size), x[rank : rank + 1], **options), x)
    note("reduce_scatter", dist.reduce_scatter(x := new(2), several(), **options), x)
    note("from one", dist.reduce_scatter_tensor(x := new(2), new(2 * size), ReduceOp.MAX, **options), x)
    note("gather", dist.gather(new(2), x := several() if rank == root else None, root, **options), x or [])
    note("scatter", dist.scatter(x := new(2), several() if rank == root else None, root, **options), x)
    note("all_to_all", dist.all_to_all_single(x := new(size, 2), new(size, 2), **options), x)
    sent, received = [rank + 2 * to for to in range(size)], [source + 2 * rank for source in range(size)]
    x = new(sum(received), 2)
    note("uneven", dist.all_to_all_single(x, new(sum(sent), 2), received, sent, **options), x)
    note("barrier", dist.barrier(**options), [])
    return results


def agrees_with_gloo(me):
    expected = every_collective(me.rank, me.size, "cpu", group=dist.new_group(backend="gloo"))
    for is_async in False, True:
        assert every_collective(me.rank, me.size, me.kind, async_op=is_async) == expected


def agrees_with_arithmetic(me):
    """What gloo lacks."""
    rank, ranks, total = me.rank, range(me.size), sum(range(me.size))
    dist.all_reduce(x := me.full(rank), ReduceOp.AVG)
    assert x.tolist() == [total / me.size] * 4
    for factor in 3.0, me.full(3, 1):
        dist.all_reduce(x := me.full(rank), dist._make_nccl_premul_sum(factor))
        assert x.tolist() == [3 * total] * 4
    dist.reduce_scatter_tensor(x, me.full(rank, 4 * me.size), dist._make_nccl_premul_sum(0.5))
    assert x.tolist() == [total / 2] * 4
    dist.all_gather(parts := [me.full(-1, each + 1) for each in ranks], me.full(rank, rank + 1))
    assert [part.tolist() for part in parts] == [[each] * (each + 1) for each in ranks]
    dist.reduce_scatter(x := me.full(-1, rank + 1), [me.full(rank, each + 1) for each in ranks])
    assert x.tolist() == [total] * (rank + 1)
    dist.all_to_all(parts := [me.full(-1, 1) for _ in ranks], [me.full(10 * rank + to, 1) for to in ranks])
    assert [part.item() for part in parts] == [10 * source + rank for source in ranks]
    dist.all_reduce(flags := torch.tensor([rank == 0, False], device=me.kind))
    assert flags.tolist() == [True, False]


def passes_objects(me):
    rank, ranks = me.rank, range(me.size)
    dist.all_gather_object(everyone := [None] * me.size, "a" * rank)
    assert everyone == ["a" * each for each in ranks]
    dist.broadcast_object_list(told := [{"from": rank}, None], src=0)
    assert told == [{"from": 0}, None]
    dist.gather_object([rank], at_root := None if rank else [None] * me.size, dst=0)
    assert rank or at_root == [[each] for each in ranks]
    dist.scatter_object_list(mine := [None], None if rank else [str(each) for each in ranks], src=0)
    assert mine == [str(rank)]
    if rank == 1:
        dist.send_object_list(["hello"], dst=0)
    elif rank == 0 and me.size > 1:
        dist.recv_object_list(mine, src=1)
        assert mine == ["hello"]


def passes_round_a_ring(me):
    left, right = (me.rank - 1) % me.size, (me.rank + 1) % me.size
    x = me.full(-1)
    batch = [dist.P2POp(dist.isend, me.full(me.rank), right), dist.P2POp(dist.irecv, x, left)]
    [work] = dist.batch_isend_irecv(batch)
    work.wait()
    assert x.tolist() == [left] * 4
    if me.size > 1:
        calls = [partial(dist.send, me.full(10 + me.rank), right), partial(dist.recv, x, left)]
        for call in reversed(calls) if me.rank else calls:
            call()
        assert x.tolist() == [10 + left] * 4


def coalesces(me):
    total = sum(range(me.size))
    x, y = me.full(me.rank), me.full(2 * me.rank, 2)
    for device in None, torch.device(me.kind, me.rank):
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            dist.all_reduce(a := x.clone())
            dist.all_reduce(b := y.clone())
        manager.wait()
        assert (a.tolist(), b.tolist()) == ([total] * 4, [2 * total] * 2)
        gathered = [me.full(-1, 4 * me.size), me.full(-1, 2 * me.size)]
        with dist._coalescing_manager(device=device):
            dist.all_gather_into_tensor(gathered[0], x)
            dist.all_gather_into_tensor(gathered[1], y)
        assert gathered[1][::2].tolist() == [2 * each for each in range(me.size)]
        with dist._coalescing_manager(device=device):
            dist.reduce_scatter_tensor(a, gathered[0])
            dist.reduce_scatter_tensor(b, gathered[1])
        assert b.tolist() == [2 * me.rank * me.size] * 2


def calls_functional_collectives(me):
    world, x, ranks = dist.group.WORLD, me.full(me.rank, me.size), list(range(me.size))
    assert funcol.all_reduce(x, "max", world).tolist() == [ranks[-1]] * me.size
    assert funcol.broadcast(x, 0, world).tolist() == [0] * me.size
    assert funcol.all_gather_tensor(x[:1], 0, world).tolist() == ranks
    assert funcol.reduce_scatter_tensor(x, "sum", 0, world).tolist() == [sum(ranks)]
    assert funcol.all_to_all_single(x, None, None, world).tolist() == ranks
    assert [each[0].item() for each in funcol.all_reduce_coalesced([x, x], "sum", world)] == [sum(ranks)] * 2


def chains_futures(me):
    work = dist.all_reduce(x := me.full(1), async_op=True)
    doubled = work.get_future().then(lambda done: done.value()[0] * 2).then(lambda done: done.wait() + 1)
    assert doubled.wait().tolist() == [2 * me.size + 1] * 4
    while not work.is_completed():
        pass
    assert x.tolist() == work.result()[0].tolist() == [me.size] * 4
    future = dist.all_reduce(me.full(1), async_op=True).get_future()  # of a tensor that only it refers to
    assert future.wait()[0].tolist() == [me.size] * 4
    with pytest.raises(ZeroDivisionError):
        work.get_future().then(lambda done: 1 / 0).wait()


def does_everything(me):
    warnings.simplefilter("ignore")  # torch renames these calls, and programs still use both names
    agrees_with_gloo(me)
    agrees_with_arithmetic(me)
    passes_objects(me)
    passes_round_a_ring(me)
    coalesces(me)
    calls_functional_collectives(me)
    chains_futures(me)


@PROFILES
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_collective_computes_its_values(profile, ranks):
    clean_on_ranks(does_everything, ranks=ranks, profile=profile)


def sums(me, has_host=False):
    dist.all_reduce(x := me.full(me.rank + 1))
    assert x.tolist() == [3] * 4
    passes_objects(me)
    dist.barrier()
    if has_host:
        dist.all_reduce(on_host := torch.ones(2))
        assert on_host.tolist() == [2, 2]
    else:
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(2))


@PROFILES
@pytest.mark.parametrize(
    ("backend", "device_id"),
    [(None, None), (None, "device"), ("own", "device"), ("own", "int"), ("cpu:gloo,kind:own", None)],
)
def test_each_way_to_choose_the_backend(profile, backend, device_id):
    clean_on_ranks(sums, "gloo" in str(backend), profile=profile, backend=backend, device_id=device_id)


def uses_a_mesh(me):
    mesh = init_device_mesh(me.kind, (2, 2), mesh_dim_names=("dp", "tp"))
    dist.all_reduce(x := me.full(me.rank), group=mesh.get_group("dp"))
    assert x.tolist() == [4 if me.rank % 2 else 2] * 4
    assert funcol.all_reduce(x, "sum", mesh["tp"]).tolist() == [6] * 4


def uses_groups(me):
    uses_a_mesh(me)
    if dist.group.WORLD.bound_device_id:
        ends = dist.new_group([0, 3])
        if me.rank in (0, 3):
            dist.broadcast(x := me.full(me.rank), src=3, group=ends)
            (dist.recv if me.rank else dist.send)(y := me.full(me.rank), 3 - me.rank, ends)
            assert (x.tolist(), y.tolist()) == ([3] * 4, [0] * 4)
        dist.all_reduce(x := me.full(me.rank), group=dist.split_group(split_ranks=[[0, 1], [2, 3]]))
        assert x.tolist() == [1 if me.rank < 2 else 5] * 4


@pytest.mark.parametrize(("profile", "device_id"), [("cuda", None), ("cuda", "device"), ("ascend", None)])
def test_meshes_and_subgroups(profile, device_id):
    clean_on_ranks(uses_groups, ranks=4, profile=profile, device_id=device_id)


def uses_only_gloo(me):
    dist.all_reduce(x := torch.ones(2))
    assert x.to(me.kind).tolist() == [2, 2]


def test_a_gloo_group_works_as_ever():
    clean_on_ranks(uses_only_gloo, backend="gloo")


def joins_twice():
    for turn in range(2):
        me = join()
        dist.all_reduce(x := me.full(turn + me.rank))
        assert x.tolist() == [2 * turn + 1] * 4
        dist.destroy_process_group()


def test_a_group_can_be_made_again():
    report = ag.check_torch(joins_twice, ranks=2, timeout=60)
    assert not report.findings and not report.unchecked, str(report)


def receives_early(me):
    """Rank 0 posts its receive, and only then makes the call that rank 1 needs before it sends."""
    x = me.full(me.rank)
    work = dist.irecv(x, 1) if me.rank == 0 else None
    dist.all_reduce(y := me.full(1))
    work.wait() if work else dist.send(x + y.sum().item(), 0)
    assert me.rank or x.tolist() == [9] * 4


def test_a_receive_may_be_posted_long_before_its_send():
    clean_on_ranks(receives_early)


def captures(me, capturing_ranks):
    x, graph = me.full(0), me.api.CUDAGraph() if me.kind == "cuda" else me.api.NPUGraph()

    def step():
        y = x + me.rank
        dist.all_reduce(y)
        dist.all_reduce(y, async_op=True).wait()
        return y * 2

    if me.rank in capturing_ranks:
        with me.api.graph(graph):
            y = step()
    for value in 1, 2:
        x.fill_(value)
        if me.rank in capturing_ranks:
            graph.replay()
        else:
            y = step()
        assert y.tolist() == [4 * (2 * value + 1)] * 4


@PROFILES
def test_a_captured_collective_runs_at_each_replay(profile):
    clean_on_ranks(captures, [0, 1], profile=profile)


def test_a_collective_is_captured_on_all_ranks_or_none():
    assert "captured" in the_finding("collective-mismatch", captures, [0]).message


def calls_wrongly(me):
    x = me.full(0)
    for call, message in [
        (lambda: dist.all_gather([x], x), "each of the 2 ranks"),
        (lambda: dist.all_gather_single(me.full(0, 7), x), "2 times the 4 elements"),
        (lambda: dist.all_gather_single(me.full(0, 8).int(), x), "one dtype"),
        (lambda: dist.all_to_all_single(me.full(0, 3), me.full(0, 3)), "does not divide"),
        (lambda: dist.all_reduce(x.int(), ReduceOp.BAND), "ReduceOp.BAND"),
        (lambda: dist.all_reduce(x[::2]), "contiguous"),
        (lambda: dist.broadcast(x, group_src=2), "no rank 2"),
        (lambda: dist.recv(x), "Pass `src`"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call()
    sums(me)


def test_a_bad_argument_raises_and_leaves_the_group_in_step():
    clean_on_ranks(calls_wrongly)


# Streams and memory. Each program is right if `fixed`, and then follows the finding's advice.


def flag_read_before_the_wait(me, fixed):
    overflowed = torch.tensor([float(me.rank)]).to(me.kind)
    work = dist.all_reduce(overflowed, async_op=True)
    if fixed:
        work.wait()
    on_host = overflowed.cpu()
    work.wait()
    assert on_host.item() == 1


def input_made_on_another_stream(me, fixed):
    x, side = me.full(1), me.api.Stream()
    side.wait_stream(me.api.current_stream())
    with me.api.stream(side):
        x.mul_(2)
    if fixed:
        me.api.current_stream().wait_stream(side)
    dist.all_reduce(x, async_op=True).wait()
    me.api.synchronize()


def waited_on_another_stream(me, fixed):
    work = dist.all_reduce(x := me.full(1), async_op=True)
    with me.api.stream(me.api.Stream()):
        work.wait()
    if fixed:
        work.wait()
    x.sum()


def blocking_call_on_a_side_stream(me, fixed):
    x, side = me.full(1), me.api.Stream()
    side.wait_stream(me.api.current_stream())
    with me.api.stream(side):
        dist.all_reduce(x)
    if fixed:
        me.api.current_stream().wait_stream(side)
    x.sum()


def sent_tensor_overwritten(me, fixed):
    work = (dist.irecv if me.rank else dist.isend)(x := me.full(1), me.peer)
    if fixed:
        work.wait()
    x.zero_()


def callbacks_result_not_awaited(me, fixed):
    future = dist.all_reduce(x := me.full(1), async_op=True).get_future()
    scaled = future.then(lambda done: done.value()[0].div_(2))
    (scaled if fixed else future).wait()
    x.sum()


def future_without_its_devices(me, fixed):
    future, side = torch.futures.Future(devices=[f"{me.kind}:{me.rank}"] * fixed), me.api.Stream()
    with me.api.stream(side):
        future.set_result(me.full(1))
    future.wait().sum()
    me.api.synchronize()


def wrapper_bypassed(me, fixed):
    gathered = funcol.all_gather_single(me.full(me.rank).bfloat16(), 0, dist.group.WORLD)
    wide = (gathered if fixed else gathered.elem).float()
    gathered.wait()
    assert wide.sum().item() == 4


def wrapper_used_on_two_streams(me, fixed):
    total, side = funcol.all_reduce(me.full(1), "sum", dist.group.WORLD), me.api.Stream()
    total.sum()
    if fixed:
        side.wait_stream(me.api.current_stream())
    with me.api.stream(side):
        total.sum()
    me.api.synchronize()


def hook_reduces_after_the_wrong_stream(me, fixed):
    """The hook runs on the stream that made the accumulator, and not on the default one."""
    weight, setup, comm = me.full(1).requires_grad_(), me.api.Stream(), me.api.Stream()

    def reduce(*_):
        bucket.copy_(weight.grad)
        comm.wait_stream(me.api.current_stream() if fixed else me.api.default_stream())
        with me.api.stream(comm):
            dist.reduce_scatter_single(shard, bucket)

    bucket, shard = me.full(0), me.full(0, 2)
    setup.wait_stream(me.api.current_stream())
    with me.api.stream(setup):
        accumulator = weight.view_as(weight).grad_fn.next_functions[0][0]
    accumulator.register_hook(reduce)
    (3 * weight).sum().backward()
    me.api.current_stream().wait_stream(comm)
    assert shard.tolist() == [6, 6]


def dropped_after_a_wait_elsewhere(me, fixed):
    work = dist.all_reduce(x := me.full(1), async_op=True)
    with me.api.stream(me.api.current_stream() if fixed else me.api.Stream()):
        work.wait()
    del x
    me.full(0)


def shrunk_in_flight(me, fixed):
    work = dist.all_reduce(x := me.full(1), async_op=True)
    if fixed:
        work.wait()
    x.untyped_storage().resize_(0)
    me.full(0)
    work.wait()


def dropped_unawaited(me, fixed):
    dist.all_reduce(me.full(1), async_op=True)
    (dist.irecv if me.rank else dist.isend)(me.full(1), me.peer)
    me.full(0)


def barrier_as_a_device_wait(me, fixed):
    with me.api.stream(me.api.Stream()):
        x = me.full(1)
    me.api.synchronize() if fixed else dist.barrier()
    x.sum()
    me.api.synchronize()


def wait_as_a_host_wait(me, fixed):
    on_host = torch.zeros(4).pin_memory().copy_(me.full(1), non_blocking=True)
    dist.barrier() if fixed else dist.all_reduce(me.full(1), async_op=True).wait()
    on_host.tolist()


def timeout_as_a_host_wait(me, fixed):
    on_host = torch.zeros(4).pin_memory().copy_(me.full(1), non_blocking=True)
    work = dist.barrier(async_op=True) if fixed else dist.all_reduce(me.full(1), async_op=True)
    work.wait(timedelta(seconds=9))
    on_host.tolist()


BUGS = [  # what NCCL and HCCL make of each, and a part of NCCL's fix, or else of HCCL's
    (flag_read_before_the_wait, "race", "race", "call `wait()` on the Work"),
    (input_made_on_another_stream, "race", "race", "let the stream that is current at"),
    (waited_on_another_stream, "race", "race", "call `wait()` on the Work"),
    (blocking_call_on_a_side_stream, "race", "race", "default_stream().wait_stream("),
    (sent_tensor_overwritten, "race", "race", "call `wait()` on the Work"),
    (callbacks_result_not_awaited, "race", "race", "or the future of 'div_'"),
    (future_without_its_devices, "race", "race", ".wait_stream("),
    (wrapper_bypassed, "race", "race", "call `wait()`"),
    (wrapper_used_on_two_streams, "race", "race", "call `wait()`"),
    (hook_reduces_after_the_wrong_stream, "race", "race", ".wait_stream("),
    (dropped_after_a_wait_elsewhere, "use-after-free", "use-after-free", "call `wait()` there"),
    (shrunk_in_flight, "use-after-free", None, "call `wait()` there"),
    (dropped_unawaited, None, None, ""),
    (barrier_as_a_device_wait, "race", None, "wait_stream("),
    (wait_as_a_host_wait, "race", "race", "synchronize()"),
    (timeout_as_a_host_wait, None, "race", "synchronize()"),
]


def all_programs(me, fixed):
    for program, *_ in BUGS:
        program(me, fixed)
        me.api.synchronize()


@cache
def all_findings(profile):
    """One job has all the bugs, which saves starting one for each."""
    report = on_ranks(all_programs, False, profile=profile)
    assert not report.unchecked
    return report.findings


@PROFILES
@pytest.mark.parametrize(("program", "on_cuda", "on_npu", "fix"), BUGS, ids=[bug[0].__name__ for bug in BUGS])
def test_a_planted_bug_is_found(profile, program, on_cuda, on_npu, fix):
    source, first = inspect.getsourcelines(program)
    own = {(__file__, first + offset) for offset in range(len(source))}
    findings = [finding for finding in all_findings(profile) if own & set(finding.sites)]
    kind = on_cuda if profile == "cuda" else on_npu
    assert {finding.kind for finding in findings} == {kind} - {None}
    if kind is not None:
        assert {rank for finding in findings for rank in finding.ranks} == {0, 1}
        assert (profile == "ascend" and on_cuda) or fix in findings[0].fix


@PROFILES
def test_the_twins_are_clean(profile):
    clean_on_ranks(all_programs, True, profile=profile)


@pytest.mark.parametrize(
    ("program", "profile", "environment", "kinds"),
    [
        (wait_as_a_host_wait, "cuda", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, []),
        (wait_as_a_host_wait, "ascend", {"HCCL_BLOCKING_WAIT": "1"}, []),
        (dropped_after_a_wait_elsewhere, "ascend", {"MULTI_STREAM_MEMORY_REUSE": "0"}, []),
        (shrunk_in_flight, "ascend", {"MULTI_STREAM_MEMORY_REUSE": "2"}, ["use-after-free"]),
    ],
)
def test_the_environment_changes_the_rules(program, profile, environment, kinds):
    report = on_ranks(program, False, profile=profile, environment=environment)
    assert [finding.kind for finding in report.findings] == kinds


def sends_twice_in_a_batch(me):
    tensors = [me.full(me.rank + each) for each in (10, 20)]
    call = dist.irecv if me.rank else dist.isend
    dist.batch_isend_irecv([dist.P2POp(call, each, me.peer) for each in tensors])[0].wait()
    assert [each[0].item() for each in tensors] == [10, 20]


def test_only_hccl_refuses_two_transfers_for_one_peer_in_a_batch():
    clean_on_ranks(sends_twice_in_a_batch)
    with pytest.raises(ag.DeviceArgumentError, match="batch"):
        on_ranks(sends_twice_in_a_batch, profile="ascend")


# Mismatches and hangs


def differs(me, what):
    x = me.full(1, 4 + me.rank * (what == "size"))
    if what == "kind" and me.rank:
        dist.broadcast(x, 0)
    elif what == "root":
        dist.broadcast(x, me.rank)
    elif what == "splits":
        dist.all_to_all_single(x, me.full(1), [2, 2], [1, 3])
    elif what == "transfer":
        dist.recv(x[:2], 0) if me.rank else dist.send(x, 1)
    else:
        x = x.int() if what == "dtype" and me.rank else x.view(2, 2) if what == "shape" and me.rank else x
        dist.all_reduce(x, ReduceOp.MAX if what == "op" and me.rank else ReduceOp.SUM)
    x.tolist()


@pytest.mark.parametrize("what", ["kind", "size", "dtype", "op", "root", "splits", "transfer"])
def test_calls_that_differ_are_a_mismatch(what):
    assert the_finding("collective-mismatch", differs, what).ranks == (0, 1)


def test_shapes_may_differ():
    clean_on_ranks(differs, "shape")


def skips_a_step(me):
    for step in range(3):
        if (me.rank, step) != (1, 1):
            dist.all_reduce(loss := me.full(1))
        dist.all_reduce(me.full(2))
    loss.tolist()


@PROFILES
def test_a_hang_says_where_the_ranks_first_fell_out_of_step(profile):
    finding = the_finding("deadlock", skips_a_step, ranks=3, profile=profile)
    first, second = finding.message.split("first fell out of step at collective 3")[1].splitlines()[1:3]
    assert "ranks 0 and 2 called" in first and "loss :=" in first
    assert "rank 1 called" in second and "me.full(2)" in second
    assert "rank 1 has ended" in finding.message


def both_send_first(me, fixed):
    mine, theirs = me.full(me.rank), me.full(-1)
    calls = [dist.P2POp(dist.isend, mine, me.peer), dist.P2POp(dist.irecv, theirs, me.peer)]
    works = dist.batch_isend_irecv(calls) if fixed else [each.op(each.tensor, me.peer) for each in calls]
    for work in works:
        work.wait()
    assert theirs[0].item() == me.peer


def opposite_orders(me, fixed, is_async=False):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: -1 if me.rank and not fixed else 1]:
        dist.all_reduce(me.full(1), group=group, async_op=is_async)
    me.api.synchronize()


def opposite_orders_on_two_streams(me, fixed):
    opposite_orders(me, fixed, is_async=True)


def synchronises_before_a_needed_call(me, fixed):
    x = me.full(1)
    if me.rank == 0:
        dist.irecv(x, 1)
        (me.api.current_stream() if fixed else me.api).synchronize()
    dist.barrier()
    if me.rank == 1:
        dist.send(x, 0)


def polls_for_ever(me, fixed):
    if me.rank == 0 or fixed:
        work = dist.all_reduce(me.full(1), async_op=True)
        while not work.is_completed():
            pass


def leaves_a_receive(me, fixed):
    if me.rank == 0 or fixed:
        (dist.isend if me.rank else dist.irecv)(me.full(1), me.peer)


def skips_a_barrier(me, fixed):
    me.full(1)
    if me.rank == 0 or fixed:
        dist.barrier()


HANGS = {
    both_send_first: "each.op(",
    opposite_orders: "dist.all_reduce(",
    opposite_orders_on_two_streams: "dist.all_reduce(",
    synchronises_before_a_needed_call: "dist.irecv(",
    polls_for_ever: "dist.all_reduce(",
    leaves_a_receive: "dist.irecv",
    skips_a_barrier: "dist.barrier(",
}


@pytest.mark.parametrize("program", HANGS)
def test_a_hang_is_a_deadlock(program):
    finding = the_finding("deadlock", program, False)
    assert any(HANGS[program] in line for line in lines(finding)), finding
    assert finding.ranks == (0, 1)


def none_hangs(me):
    for program in HANGS:
        program(me, True)


@PROFILES
def test_the_twins_of_the_hangs_are_clean(profile):
    clean_on_ranks(none_hangs, profile=profile)


def test_after_eager_initialisation_transfers_share_the_groups_stream():
    the_finding("deadlock", receives_early, device_id="device")


def computes_on_a_value_to_come(me):
    """On a GPU, rank 0 only enqueues the `mul`, and goes on to the barrier."""
    x, side = me.full(1), me.api.Stream()
    if me.rank == 0:
        work = dist.irecv(x, 1)
        with me.api.stream(side):
            work.wait()
            x.mul_(2)
    dist.barrier()
    if me.rank == 1:
        dist.send(x, 0)
    me.api.synchronize()


def test_a_stall_of_our_own_making_is_no_deadlock():
    with pytest.raises(
        ag.UnsupportedError, match=r"Cannot check rank 0 .* needs the values of its recv"
    ) as info:
        on_ranks(computes_on_a_value_to_come)
    assert "deadlock" not in str(getattr(info.value, "__notes__", ""))


def has_another_thread(me):
    has_worked = threading.Event()
    work = lambda: (me.full(1), has_worked.set(), threading.Event().wait())  # noqa: E731
    threading.Thread(target=work, daemon=True).start()
    has_worked.wait()
    skips_a_barrier(me, False)


def test_a_hang_that_another_thread_might_end_is_no_deadlock():
    with pytest.raises(ag.UnsupportedError, match="Cannot tell whether the ranks hang"):
        on_ranks(has_another_thread)
