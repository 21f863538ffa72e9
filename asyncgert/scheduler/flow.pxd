cimport cython

from asyncgert.waiting.holding cimport Hold
from asyncgert.waiting.waitfor cimport Party


@cython.final
cdef class Attention:
    cdef public Hold progress
    cdef public bint is_for_thread
    cdef object _task

    cpdef follow_current_task(self)


cdef class _Waiter(Party):
    cdef public object run, execution, woken

    cpdef wake(self)
    cpdef check_woken(self)


cdef class Flow(_Waiter):
    cdef public object node, threads, stalled_by, on_unwanted
    cdef public Hold progress
    cdef public list readers
    cdef public Py_ssize_t buffer, count
    cdef public bint is_open, is_unwanted, has_ended

    @cython.locals(reader=Reader)
    cpdef bint put(self, item) except -1

    cpdef resume_if_room(self)
    cdef list _behind(self)
    cpdef check_woken(self)


@cython.final
cdef class Reader(_Waiter):
    cdef public Flow flow
    cdef public Attention attention
    cdef public object items, on_item
    cdef public bint has_left, is_handed_over, is_interrupted

    cpdef take(self)
    cdef _follow_current_task(self)


cdef bint _is_held_up(Hold progress) except -1
