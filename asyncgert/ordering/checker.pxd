cimport cython

from asyncgert.ordering.clocks cimport CheckedOp
from asyncgert.ordering.happens_before cimport HappensBefore
from asyncgert.ordering.reuse cimport CheckedMemory


@cython.final
cdef class Checker:
    cdef public HappensBefore order
    cdef public object pools, call_order, bits, needed
    cdef public bint saw_bits, saw_collectives
    cdef object _findings, _warnings, _undecided_reuses

    cpdef touch(self, CheckedOp op, CheckedMemory memory, ranges, bint writes)

    @cython.locals(memory=CheckedMemory)
    cpdef _judge(self, CheckedOp op, bint is_needless)
