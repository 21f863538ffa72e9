cimport cython

from asyncgert.device.core.operation cimport Operation, StreamState
from asyncgert.ordering.checker cimport Checker
from asyncgert.ordering.clocks cimport CheckedOp, CheckedStream


cdef class Counterparts:
    cdef public Checker checker
    cdef object _arrays, _graph_pools

    cpdef CheckedStream stream_of(self, StreamState stream)
    cpdef CheckedOp new_op(self, Operation op)
    cpdef touch(self, CheckedOp op, tuple reads, tuple writes)
    @cython.final
    cdef _touch_one(self, CheckedOp op, operand, bint is_write)
