cimport cython

from asyncgert.waiting.key cimport Key, Request
from asyncgert.waiting.line cimport Line


cdef class Lock:
    cdef public object _arrivals
    cdef public Py_ssize_t _holders_waiting
    cdef public dict _convoys, _suspects, _stalled
    cdef public object _changed

    @cython.locals(key=Key)
    cpdef request(self, Request request)

    cpdef release(self, Request request)
    cpdef _on_settled(self, Key key)

    @cython.locals(key=Key)
    cpdef _take_slots(self, Request request)

    @cython.locals(key=Key)
    cpdef _start_waiting(self, Request request, list lacking)

    @cython.locals(key=Key)
    cpdef _stop_waiting(self, Request request, released_by)

    cpdef _grant(self, Request request, released_by)

    @cython.locals(key=Key)
    cpdef _drop(self, Request request)

    @cython.locals(key=Key)
    cpdef _settle(self, released_by)

    cpdef _serve(self, Request request, released_by)
    cpdef _stand(self, Request request, Key key)
    cpdef Key _leave_line(self, Request request)
    cpdef _pass_reservations(self, Request was_first, Request is_first)
    cpdef _leave_line_and_convoy(self, Request request)

    @cython.locals(key=Key)
    cpdef bint _may_be_in_cycle(self, Request request) except -1


@cython.locals(key=Key)
cdef Key _where_to_stand(Request request, list lacking)

cdef bint _notify(Request request) except -1
