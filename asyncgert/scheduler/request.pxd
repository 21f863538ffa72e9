from asyncgert.scheduler.limits cimport Entry
from asyncgert.waiting.key cimport Key, Request


cdef class NamedKey(Key):
    cdef public Entry entry
    cdef public Py_ssize_t held_up


cdef class NamedRequest(Request):
    cdef public tuple names, paced_by
    cdef public object owner, execution, subscribers, costs
    cdef public Py_ssize_t weight
    cdef public NamedKey counted_at

    cpdef on_wait_start(self, lacking)
    cpdef on_wait_end(self, released_by)
