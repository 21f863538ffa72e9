"""PyTorch's own stream sanitizer on the same programs.

Its analysis and its reading of operators run unchanged. The stream calls that it would hear of from the CUDA
runtime come from the simulated device.
"""

import re
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.cuda import _sanitizer
from torch.utils._python_dispatch import TorchDispatchMode

import asyncgert as ag
from asyncgert.frontends.torch.shadows import tensors_in
from asyncgert.frontends.torch.simulation import active
from tests.frontends.torch.programs import CORRECT, RACY
from tests.frontends.torch.support import findings

PAGE = Path(__file__).parents[3] / "docs" / "pytorch.md"
ROWS = {
    name: (ours, theirs)
    for name, ours, theirs in re.findall(r"(?m)^\| `(\w+)` \| ([a-z, ]+) \| ([a-z, ]+) \|$", PAGE.read_text())
}


class RuntimeCalls(ag.Observer):
    def __init__(self, handler):
        self.handler = handler

    def submitted(self, op):
        if op.kind == "record":
            self.handler._handle_event_record(op.id, op.stream.id)
        elif op.kind == "wait" and op.after:
            self.handler._handle_event_wait(op.after[0].id, op.stream.id)
        elif op.kind == "query" and op.after:
            if isinstance(op.subject, ag.Event):
                self.handler._handle_event_synchronization(op.after[0].id)
            else:
                self.handler._handle_stream_synchronization(op.after[0].stream.id)


class Sanitizer(_sanitizer.CUDASanitizerDispatchMode):
    def __init__(self):
        TorchDispatchMode.__init__(self)
        self.event_handler = _sanitizer.EventHandler()
        active().device.add_observer(RuntimeCalls(self.event_handler))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        on_device = property(active().on_device)
        with torch._C.DisableTorchFunction(), mock.patch.object(torch.Tensor, "is_cuda", on_device):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            for tensor in tensors_in(result):
                free = self.event_handler._handle_memory_deallocation
                weakref.finalize(tensor.untyped_storage(), free, tensor.data_ptr())
        return result


def sanitizer_objects(program, *args):
    def sanitized():
        with Sanitizer():
            program(*args)

    try:
        ag.check_torch(sanitized)
    except _sanitizer.CUDASanitizerErrors:
        return True
    return False


def verdicts(objects, program):
    if program in CORRECT:
        return "false alarm" if objects(program, "cuda") else "clean"
    return ("found" if objects(program, False) else "missed") + (
        ", false alarm" * bool(objects(program, True))
    )


@pytest.mark.parametrize("program", [*RACY, *CORRECT])
def test_the_table_in_the_docs_is_what_both_tools_say(program):
    measured = verdicts(findings, program), verdicts(sanitizer_objects, program)
    assert measured == ROWS.get(program.__name__), f"| `{program.__name__}` | {' | '.join(measured)} |"
