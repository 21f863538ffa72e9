cimport cython

from asyncgert.waiting.waitfor cimport Party


@cython.final
cdef class Operation:
    cdef object __weakref__
    cdef public str kind
    cdef public object site, subject, prepare, action, label, duration
    cdef public tuple reads, writes, after
    cdef public long long id
    cdef public StreamState stream
    # Times stay Python's numbers, so that whole durations give a whole clock either way.
    cdef public object owner, enqueued, end, error, replayed, checked
    cdef public dict watchers

    cpdef watch(self, watcher)
    cpdef find_name(self)


@cython.final
cdef class StreamState(Party):
    cdef object __weakref__
    cdef public object device, name, queue, time, blocker, closed, branch, checked
    cdef public long long id, event_slots
    cdef public Operation last
    cdef public list unvisited
    cdef public bint is_default, is_blocking


cdef class StreamHandle:
    cdef public StreamState state


cdef class SignalHandle:
    cdef public object signal


cpdef function_name(fn, default)
