cimport cython

from asyncgert.scheduler.attempt cimport Attempt
from asyncgert.scheduler.keys cimport KeyTable
from asyncgert.scheduler.ready cimport ReadyList
from asyncgert.scheduler.request cimport NamedRequest


@cython.final
cdef class Parking:
    cdef public dict attempts
    cdef ReadyList _ready
    cdef KeyTable _keys
    cdef object _threads, _turned_away, _for_thread
    cdef Py_ssize_t _hops

    cdef _park(self, Attempt attempt, state)
    cdef _unpark(self, Attempt attempt)
    cpdef bint take_keys(self, Attempt attempt, bint is_skipped) except -1
    cpdef release_keys(self, Attempt attempt)
    cpdef bint _decided(self, Attempt attempt) except -1
