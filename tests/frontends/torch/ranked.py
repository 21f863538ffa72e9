"""Runs a function on ranks that have joined a process group. It gets a `Me`."""

import os
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import asyncgert as ag

TIMEOUT = 120  # only so that a hang of the check itself says where the ranks are


class Me(NamedTuple):
    rank: int
    size: int
    kind: str  # "cuda" or "npu"

    @property
    def api(self):
        return getattr(torch, self.kind)

    @property
    def peer(self):
        return 1 - self.rank

    def full(self, value, count=4):
        return torch.full((count,), float(value), device=self.kind)


def join(backend="own", device_id=None):
    kind = "cuda" if torch.cuda.is_available() else "npu"
    me = Me(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), kind)
    me.api.set_device(me.rank)
    own = "nccl" if kind == "cuda" else "hccl"
    device = {None: None, "int": me.rank, "device": torch.device(kind, me.rank)}[device_id]
    dist.init_process_group(backend and backend.replace("own", own).replace("kind", kind), device_id=device)
    return me


def _joined(fn, args, environment, how):
    with mock.patch.dict(os.environ, environment):
        fn(join(**how), *args)
    dist.destroy_process_group()


def on_ranks(fn, *args, ranks=2, profile="cuda", environment=(), **how):
    program = partial(_joined, fn, args, dict(environment), how)
    return ag.check_torch(program, profile, ranks=ranks, timeout=TIMEOUT)


def clean_on_ranks(fn, *args, **options):
    report = on_ranks(fn, *args, **options)
    assert not report.findings and not report.unchecked, str(report)
    return report
