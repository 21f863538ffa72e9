cimport cython

from asyncgert.ordering.clocks cimport CheckedOp, CheckedStream, advance, has_seen, join


@cython.final
cdef class HappensBefore:
    cdef public CheckedStream host
    cdef object _judge, _unplaced
    cdef long long _count
    cdef dict _host_clock, _last_settled

    cpdef enqueue(self, CheckedOp op, after, bint held)

    @cython.locals(follower=CheckedOp)
    cpdef release(self, CheckedOp op, after)

    cpdef host_acts(self, CheckedOp op)

    @cython.locals(op=CheckedOp)
    cpdef host_waited(self, ops)

    @cython.locals(earlier=CheckedOp)
    cdef _count_missing(self, CheckedOp op, earlier_ops)

    @cython.locals(earlier=CheckedOp, brings_order=bint, is_needless=bint)
    cdef _place(self, CheckedOp op)


@cython.locals(record=CheckedOp)
cdef bint _can_be_removed(CheckedOp wait, dict host_knew) except -1
