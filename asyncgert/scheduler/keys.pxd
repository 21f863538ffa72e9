cimport cython

from asyncgert.scheduler.limits cimport Entry
from asyncgert.scheduler.request cimport NamedKey, NamedRequest
from asyncgert.waiting.key cimport Key, Request
from asyncgert.waiting.lock cimport Lock


cdef class KeyTable(Lock):
    cdef public object limits
    cdef object _on_wait
    cdef public dict keys
    cdef dict _lasting

    cpdef ask(self, NamedRequest request, bint may_overload=*)
    @cython.locals(entry=Entry)
    cdef _add_key(self, name, loop)

    @cython.locals(key=NamedKey)
    cpdef _take_slots(self, Request request)

    @cython.locals(key=NamedKey)
    cpdef _drop(self, Request request)

    cpdef _on_settled(self, Key key)

    @cython.locals(key=NamedKey)
    cpdef bint is_over_the_limit(self, NamedRequest request) except -1

    @cython.locals(before=NamedKey)
    cdef _count_at(self, NamedKey key, NamedRequest request)

    cpdef _start_waiting(self, Request request, list lacking)
    cpdef _stop_waiting(self, Request request, released_by)
