cimport cython

from asyncgert.device.core.engine cimport Engine


@cython.final
cdef class Driver:
    cdef public Engine engine
    cdef public object waits, deadlocks, loop, host_is_busy
    cdef object _context, _scheduled_on
    cdef long long _held_turns, _count_when_held, _count_last_turn

    cdef bint _host_goes_first(self) except -1
    cdef bint _run_slice(self) except -1
    cdef _horizon(self)
