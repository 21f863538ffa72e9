"""Records what each turn of a run touched, and which turns had to come before it, for the exhaustive search.

A footprint names memory by its bytes, an operation's end by the operation's id, and a notify or a flag by its
name. All of Python's own state is one thing, `_HOST`, so any two turns that run unknown code conflict:

    turn                                 footprint
    a task, a thread or a callback       writes the host; reads the end of each operation that it asks about
    a copy, or a launch that is pure     writes its own end and its outputs; reads its inputs and variables
    any other launch                     the same, and writes the host

A footprint that names too much only costs runs, but one that names too little loses schedules.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from asyncgert.device import Buffer
from asyncgert.device.lowlevel import DeviceControls, Operation
from asyncgert.explorer.purity import Variable, variables_if_pure
from asyncgert.explorer.turn import Footprint, Turn
from asyncgert.hooks import DeviceOperation, Observer

_HOST = "host"  # Python objects, plain arrays and the loop's queue. Every turn of the host writes it.
_EVENT_SLOTS_TO_SPARE = 1024
_MOST_WATCHED = 64  # variables, since each is looked at after every turn


class FootprintRecorder(Observer):
    def __init__(
        self, controls: DeviceControls, turns: list[Turn], has_host_work: Callable[[], bool]
    ) -> None:
        self._controls = controls
        self._turns = turns
        self._has_host_work = has_host_work
        self._enqueued_in: dict[int, int] = {}  # these three give a turn's position, by an operation's id
        self._started_in: dict[int, int] = {}  # only for the parts of collectives
        self._ended_in: dict[int, int] = {}
        self._awaited: set[Operation] = set()  # by a host that has nothing else to do
        self._pure: dict[int, list[Variable]] = {}  # what each pure launch reads besides its operands
        self._watched: dict[tuple[int, str], Variable] = {}  # all of those, by home and name

    def begin(self, actor: int) -> None:
        """Start a turn. A stream's is the end of its first operation, so its footprint is known at once."""
        if actor >= 0:
            turn = Turn(actor, [self._ended_in[op.id] for op in self._awaited if op.id in self._ended_in])
            turn.footprint.add(_HOST, True)
            self._awaited.clear()
        else:
            op = next(op for _, _, op in self._controls.ready if op.stream.id == ~actor)
            turn = Turn(actor, [self._enqueued_in[op.id], *(self._ended_in[other.id] for other in op.after)])
            self._predict(op, turn.footprint)
            if op.kind == "collective":
                self._place_part(op, turn)
        self._turns.append(turn)

    def end(self) -> None:
        """Add to the turn that is ending each watched variable that it has assigned."""
        for key, variable in self._watched.items():
            if variable.has_changed:
                self._watched[key] = Variable.look_up(variable.name, variable.home)
                self._turns[-1].footprint.add(_label_of(variable), True)

    def touch_everything(self) -> None:
        self._turns[-1].footprint.is_everything = True

    def consulted(self, op: Operation, to_wait: bool) -> None:
        if to_wait and not self._has_host_work():  # then it makes no difference whether it has to suspend
            self._awaited.add(op)
        else:
            self._turns[-1].footprint.add(op.id, False)

    def submitted(self, op: DeviceOperation) -> None:
        self._enqueued_in[op.id] = len(self._turns) - 1
        if op.kind in ("read", "write"):
            _add_operands(op, self._turns[-1].footprint)
        elif op.kind == "launch" and (variables := variables_if_pure(op.subject)) is not None:
            self._pure[op.id] = variables
            for variable in variables:
                if len(self._watched) < _MOST_WATCHED:
                    self._watched.setdefault(_key_of(variable), variable)

    def finished(self, op: DeviceOperation) -> None:
        self._ended_in[op.id] = len(self._turns) - 1
        if self._controls.has_faulted:  # a fault may drop the work of any stream
            self.touch_everything()

    def _place_part(self, op: Operation, turn: Turn) -> None:
        """A rank's part in a collective takes two turns. The ranks may start in any order, and end in any."""
        if op.error is not None or op.action is None:  # failed or dropped, by a turn that is not known here
            turn.footprint.is_everything = True
        elif met := self._controls.met_by(op):
            turn.causes += [self._started_in[part.id] for part in met if part.id in self._started_in]
        else:
            self._started_in[op.id] = len(self._turns)

    def _predict(self, op: Operation, footprint: Footprint) -> None:
        controls = self._controls
        footprint.add(op.id, True)
        _add_operands(op, footprint)
        if op.kind in ("callback", "stall") or (
            op.kind == "launch" and not self._add_variables(op, footprint)
        ):
            footprint.add(_HOST, True)
        elif controls.uses_signal(op):
            footprint.add(("signal", op.subject.name), True)
        elif op.kind == "record" and controls.event_limit < controls.call_count + _EVENT_SLOTS_TO_SPARE:
            footprint.add(_HOST, True)  # event slots may run out, and then who has one depends on the order
        # The operation's end may also wake the host. Waking another stream is a cause, and no conflict.
        waits, other_work = controls.followers(op)
        if other_work or (waits and controls.wait_count > 1):
            footprint.add(_HOST, True)
        elif waits and op not in self._awaited:  # the operations of one wait may end in any order
            footprint.add(_HOST, False)

    def _add_variables(self, launch: Operation, footprint: Footprint) -> bool:
        """Add what the launch's function reads besides its operands. False if that may not be all it does."""
        variables = self._pure.get(launch.id)
        if variables is None or any(variable.has_changed for variable in variables):
            return False
        for variable in variables:
            # One that is not watched may have been assigned by any turn that runs the user's code.
            footprint.add(_label_of(variable) if _key_of(variable) in self._watched else _HOST, False)
        return True


def _key_of(variable: Variable) -> tuple[int, str]:
    return id(variable.home), variable.name


def _label_of(variable: Variable) -> tuple[str, str]:
    """Its name alone, since footprints are compared between runs, and each run has new closures."""
    return "variable", variable.name


def _add_operands(op: DeviceOperation, footprint: Footprint) -> None:
    for operands, writes in (op.reads, False), (op.writes, True):
        for operand in operands:
            if not isinstance(operand, Buffer):
                # Even a read-only view hands out an array's objects, and a subclass runs its own code.
                footprint.add(_HOST, writes or type(operand) is not np.ndarray or operand.dtype.hasobject)
                continue
            allocation = operand.allocation
            memory = "memory", allocation.pool.device_index
            what, base = (("pinned", allocation.id), 0) if allocation.pinned else (memory, allocation.address)
            if ranges := operand.byte_ranges():
                footprint.add(what, writes, base + ranges[0][0], base + ranges[-1][1])
