"""The values of a clean program, from running its calls one by one on arrays. NaN stands for any value."""

from collections import defaultdict

import numpy as np

from tests.ordering.programs import SHAPE, VIEWS
from tests.ordering.running import compute

REDUCTIONS = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max, "avg": np.mean}


def inputs_of_launches(truth):
    """As `Outcome.inputs`. Any order that happens-before allows gives the same."""
    memory, inputs, sent = defaultdict(lambda: np.full(SHAPE, np.nan, "float32")), {}, {}
    started = {start: call for call, start in truth.starts.items()}

    def read(buffer, view):
        return memory[buffer][VIEWS[view]].flatten()

    def write(buffer, view, values):
        memory[buffer][VIEWS[view]] = values.reshape(memory[buffer][VIEWS[view]].shape)
        for name, other in truth.sharers:
            if name == buffer:
                memory[other][VIEWS[view]] = np.nan

    for call in sorted(truth.edges, key=lambda call: truth.ancestors[call].bit_count()):
        if call.verb == "start":
            for number, request in enumerate(started[call].requests):
                sent[started[call], number] = request.src and read(*request.src)
        elif call.verb == "collective":
            for number, request in enumerate(call.requests):
                if request.dst:
                    data = np.array([sent[seat] for seat in truth.meetings.sources(call, number)])
                    write(*request.dst, _received(request, truth.meetings.rank[call], data))
        elif call.verb == "copy":
            (src, src_view, _), (dst, dst_view, _) = call.accesses
            write(dst, dst_view, read(src, src_view))
        elif call.verb == "launch":
            reads = [read(buffer, view) for buffer, view, writes in call.accesses if not writes]
            outputs = {(buffer, view): read(buffer, view) for buffer, view, writes in call.accesses if writes}
            compute(inputs, call.value, len(reads), *reads, *outputs.values())
            for place, values in outputs.items():
                write(*place, values)
    return inputs


def _received(request, rank, data):
    """`data` has a row for each rank whose data reaches this one."""
    if request.op:
        with np.errstate(all="ignore"):
            total = REDUCTIONS[request.op](data, axis=0)
        return total.reshape(len(data), -1)[rank] if request.kind == "reduce_scatter" else total
    return data.reshape(len(data), len(data), -1)[:, rank] if request.kind == "all_to_all" else data
