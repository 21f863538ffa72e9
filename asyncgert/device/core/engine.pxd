cimport cython

from asyncgert.device.core.operation cimport Operation, StreamState


cdef frozenset _WAITS


@cython.final
cdef class Engine:
    cdef object __weakref__
    cdef public object timing, now, stream_ids, marker_ids, allocation_ids, thread, wake, observers, from_threads
    cdef public long long count, slotless, budget
    cdef public list ready
    cdef public dict parked, captures
    cdef public bint has_groups, any_tainted, running
    cdef object _horizon, _named

    @cython.locals(op=Operation, earlier=Operation)
    cpdef begin(self, StreamState stream)

    @cython.locals(earlier=Operation)
    cdef _resume(self, StreamState stream)

    cpdef run(self, horizon)

    @cython.locals(op=Operation, head=Operation)
    cdef _end_operations(self, tuple entry, bint just_one)

    cpdef tell(self, str event, Operation op)
    cdef _tell_finished(self, Operation op, end)
