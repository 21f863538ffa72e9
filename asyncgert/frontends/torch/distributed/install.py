"""Makes torch create our backend for `"nccl"` and `"hccl"`, and hands it the groups' operators.

A backend cannot be written in Python. So each group gets torch's do-nothing backend in C++, and ours is kept
beside it. A group that also has gloo for the CPU goes on using that for CPU tensors.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from asyncgert.frontends.torch import private
from asyncgert.frontends.torch.devices import accelerator, index_of, place_of
from asyncgert.frontends.torch.distributed import batch_norm, ddp, futures
from asyncgert.frontends.torch.distributed.backend import Backend, Options
from asyncgert.frontends.torch.distributed.exchanges import Arguments
from asyncgert.frontends.torch.distributed.world import World
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.ranks.messages import Joined, Joining
from asyncgert.frontends.torch.shadows import tensors_in
from asyncgert.frontends.torch.simulation import Simulation

Original = Callable[..., Any]
Group = dist.ProcessGroup
_COLLECTIVES = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv")
_MADE_OF_OTHERS = (
    "_c10d_functional",
    "_dtensor",
    "fsdp",
)  # namespaces whose operators only call other operators


class _Caller(threading.local):
    is_python = False  # and not C++, which in practice is DDP's reducer
    factor: Any = None  # of a `PREMUL_SUM`, which its operator is not told


class _BarrierOptions(c10d.BarrierOptions):
    device: Any = None  # in place of torch's, which takes no NPU and would allocate there

    def __init__(self) -> None:
        super().__init__()
        vars(_BarrierOptions.__mro__[1])["device"].__set__(self, torch.device("cpu"))  # for gloo


def install(patches: Patches, simulation: Simulation, world: World, for_callbacks: Callable[[], Any]) -> None:
    _Groups(simulation, world).install(patches)
    futures.install(patches, simulation, for_callbacks)
    batch_norm.install(patches)
    ddp.install(patches, simulation, for_callbacks)


class _Groups:
    def __init__(self, simulation: Simulation, world: World) -> None:
        self._simulation, self._world = simulation, world
        self._backends: dict[Any, Backend] = {}  # by group
        self._bound: dict[Any, Any] = {}  # each group's `bound_device_id`
        self._with_host: set[Any] = set()  # the groups that have a backend for the CPU
        self._caller = _Caller()

    def install(self, patches: Patches) -> None:
        simulation = self._simulation
        patches.callback(self._destroy_leftovers)
        for module in c10d, dist:
            patches.add(module, "ProcessGroupNCCL", Backend)
        patches.set(c10d, "_NCCL_AVAILABLE", True)
        patches.set(c10d, "default_pg_nccl_timeout", c10d.default_pg_timeout)
        patches.set(c10d, "BarrierOptions", _BarrierOptions)
        patches.set(torch.cuda.nccl, "version", lambda: (2, 27, 0))
        patches.set(torch._C, "_get_accelerator", lambda check=False: accelerator(simulation, None))  # noqa: SLF001
        patches.wrap(c10d, "has_torch_function", _has_subclass)
        patches.wrap(c10d, "_get_split_source", _torchs_split_source)
        patches.wrap(c10d, "rendezvous", self._rendezvous)
        patches.wrap(c10d, "_update_default_pg", self._join)
        for name in "_register_backend", "_get_backend", "_start_coalescing", "_end_coalescing":
            patches.wrap(Group, name, getattr(self, name))
        patches.wrap(Group, "barrier", self._barrier)
        patches.wrap(Group, "split_group", self._split)
        for name in [name for name in vars(Group) if name.startswith(_COLLECTIVES)]:
            patches.wrap(Group, name, self._from_python)
        patches.set(Group, "bound_device_id", property(self._bound.get, self._bound.__setitem__))
        patches.set(
            Group, "_device_types", property(partial(self._device_types, vars(Group)["_device_types"]))
        )
        if simulation.offers_npu:
            self._offer_hccl(patches)
        simulation.operator_handlers["c10d"] = self._collective
        simulation.operator_handlers |= dict.fromkeys(_MADE_OF_OTHERS, self._in_parts)

    def _offer_hccl(self, patches: Patches) -> None:
        def create(options: Any, own: Any) -> Backend:
            self._simulation.choose_npu()
            own = own or Options()
            own.global_ranks_in_group = options.global_ranks_in_group
            return Backend(options.store, options.group_rank, options.group_size, own)

        names = dist.Backend
        for table in "_plugins", "default_device_backend_map", "backend_capability", "backend_type_map":
            patches.enter_context(mock.patch.dict(getattr(names, table)))
        patches.set(names, "backend_list", list(names.backend_list))
        patches.add(names, "HCCL", "hccl")
        names.register_backend("hccl", create, extended_api=True, devices=["npu"])
        patches.add(dist, "is_hccl_available", lambda: True)

    def _destroy_leftovers(self) -> None:
        """A group must not outlive the check that its backend belongs to."""
        for group in self._backends:
            with suppress(ValueError):  # it has been destroyed already
                dist.destroy_process_group(None if group is dist.GroupMember.WORLD else group)

    # Making groups

    def _rendezvous(
        self, rendezvous: Original, url: str, rank: int = -1, size: int = -1, **kwargs: Any
    ) -> Any:
        count = size if size >= 0 else int(os.environ.get("WORLD_SIZE", "0"))
        if self._world.lone is not None and "RANK" not in os.environ and rank < 0 and url == "env://":
            self._simulation.refuse("a program that expects torchrun", "Pass `--ranks N`, or `ranks=N`.")
        with self._simulation:
            self._world.link.send(Joining(count))
        return rendezvous(url, rank, size, **kwargs)

    def _join(self, update: Original, group: Any) -> None:
        """The default group has been made. The ranks tell each other which processes they are."""
        update(group)
        if group is None or group.name() == "fake" or (self._world.lone and group not in self._backends):
            return
        if self._world.lone is not None and group.size() > 1:
            remedy = "Pass `--ranks N`, or start the processes with `torch.multiprocessing`."
            self._simulation.refuse(f"one rank of {group.size()} on its own", remedy)
        store, rank = group.get_group_store(), group.rank()
        with self._simulation:
            self._world.link.send(Joining(group.size()))
        store.set(f"asyncgert/{rank}", str(os.getpid()))
        processes = tuple(int(store.get(f"asyncgert/{each}")) for each in range(group.size()))
        store.set(f"asyncgert/{rank} has read", "")
        if rank == 0:  # it may have the store's server, and so must not exit sooner
            store.wait([f"asyncgert/{each} has read" for each in range(group.size())])
        with self._simulation:
            self._world.rank = rank
            self._world.link.send(Joined(processes, rank))

    def _register_backend(self, register: Original, group: Any, device: Any, kind: Any, backend: Any) -> None:
        if isinstance(backend, Backend):
            backend.attach(self._simulation, self._world)
            self._backends[group], backend = backend, private.idle_backend(backend.rank(), backend.size())
            with private.no_function_mode():
                device = torch.device("cuda")
        elif device.type == "cpu":
            self._with_host.add(group)
        register(group, device, kind, backend)

    def _split(self, split: Original, parent: Any, ranks: list[int], **options: Any) -> Any:
        if (backend := self._backends.get(parent)) is None:
            return split(parent, ranks, **options)
        if parent.rank() not in ranks:
            return None
        name, rank, own = options["group_name"], ranks.index(parent.rank()), Options()
        store = dist.PrefixStore(f"{name}/", parent.get_group_store())
        own.global_ranks_in_group = [backend.members[each] for each in ranks]
        group: Any = Group(store, rank, len(ranks))
        new, kinds = Backend(store, rank, len(ranks), own), Group.BackendType
        new.is_eager = True
        private.register_backend(group, accelerator(self._simulation, None), kinds.NCCL, new)
        if parent in self._with_host:
            gloo = dist.ProcessGroupGloo(
                dist.PrefixStore("cpu/", store), rank, len(ranks), c10d.default_pg_timeout
            )
            private.register_backend(group, torch.device("cpu"), kinds.GLOO, gloo)
        # Last, as a group keeps its name in its backends.
        private.set_up_group(group, name, options.get("group_desc") or "undefined", kinds.NCCL)
        return group

    def _device_types(self, original: Any, group: Any) -> list[Any]:
        devices: list[Any] = original.__get__(group)
        if group not in self._backends:
            return devices
        return [each if each.type == "cpu" else accelerator(self._simulation, None) for each in devices]

    def _get_backend(self, get: Original, group: Any, device: Any) -> Any:
        if group in self._backends and str(device) != "cpu":
            return self._named(group)
        return get(group, device)

    def _named(self, group: Any) -> Backend:
        self._backends[group].take_name(group)
        return self._backends[group]

    # Their calls

    def _start_coalescing(self, start: Original, group: Any, device: Any) -> Any:
        if group in self._backends and place_of(self._simulation, device):
            return self._named(group).start_coalescing()
        return start(group, device)

    def _end_coalescing(self, end: Original, group: Any, device: Any) -> Any:
        if group in self._backends and place_of(self._simulation, device):
            return self._named(group).end_coalescing()
        return end(group, device)

    def _barrier(self, barrier: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
        opts = kwargs.get("opts", args[0] if args else None)
        device = getattr(opts, "device", None)
        if group not in self._backends or (group in self._with_host and str(device) == "cpu"):
            return barrier(group, *args, **kwargs)
        index = index_of(self._simulation, None if str(device) == "cpu" else device)
        return self._named(group).barrier(index, getattr(opts, "asyncOp", True))

    def _from_python(self, method: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
        ops = (
            getattr(each, "reduceOp", each)
            for each in (*args, *kwargs.values())
            if not isinstance(each, Tensor)
        )
        op: Any = next((each for each in ops if isinstance(each, dist.ReduceOp)), None)
        is_scaled = op is not None and op == dist.ReduceOp.PREMUL_SUM
        with self._as_python(op.factor if is_scaled else None):
            return method(group, *args, **kwargs)

    @contextmanager
    def _as_python(self, factor: Any = None) -> Iterator[None]:
        caller = self._caller
        outer, caller.is_python, caller.factor = caller.is_python, True, factor
        try:
            yield
        finally:
            caller.is_python = outer

    def _in_parts(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """A functional collective, say, allocates its results, calls the group, and keeps the Work."""
        thread = self._simulation.thread
        if not self._backends or (kernel := private.own_kernel(operator)) is None:
            return NotImplemented
        outer = thread.target, thread.arguments
        thread.target, thread.arguments = None, args
        try:
            with self._as_python():
                return kernel(*args, **kwargs)
        finally:
            thread.target, thread.arguments = outer

    def _collective(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        simulation, is_python = self._simulation, self._caller.is_python
        named = private.named_arguments(operator, args, kwargs)
        read = getattr(Arguments, operator.overloadpacket.__name__.lstrip("_"), None)
        if read is None or (group := Group.unbox(named["process_group"])) not in self._backends:
            return NotImplemented
        tensors = tensors_in(args)
        on_device = [simulation.on_device(tensor) for tensor in tensors]
        if not any(on_device) and group in self._with_host:
            return NotImplemented
        if not all(on_device) and is_python:
            raise RuntimeError("No backend type associated with device type cpu")
        if any(tensor.layout is not torch.strided for tensor in tensors):
            simulation.refuse("a collective on a sparse tensor", "Use a dense one for the check.")
        backend = self._named(group)
        with private.no_operator_mode():
            exchanges = read(Arguments(backend.rank(), backend.size(), self._caller.factor), *named.values())
        work = backend.run(exchanges, named.get("async_op", True), args[0])
        work.is_reducers, work.is_stacked = not is_python, read is Arguments.allgather_
        if not any(on_device) and exchanges[0].call.kind != "all_reduce":
            work.wait()  # the reducer's own numbers, which it would now copy back from the device
            simulation.synchronize(simulation.stream)
        return (args[0], work.boxed()) if private.result_count(operator) == 2 else work.boxed()


def _torchs_split_source(find: Original, group: Any) -> Any:
    """A new group of ours needs nothing from its parent's backend, which torch's C++ could not take."""
    return None if isinstance(source := find(group), Backend) else source


def _has_subclass(has_torch_function: Original, arguments: Any) -> bool:
    """Otherwise torch would lift our function mode for the whole call, which asks where its tensors are."""
    return any(type(each) not in (Tensor, torch.nn.Parameter) for each in tensors_in(arguments)) and (
        any(type(each).__torch_function__ is not private.no_torch_function for each in tensors_in(arguments))
    )
