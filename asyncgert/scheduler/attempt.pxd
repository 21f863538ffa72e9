cimport cython

from asyncgert.scheduler.plan cimport Call
from asyncgert.scheduler.request cimport NamedRequest


@cython.final
cdef class Attempt:
    cdef public tuple item
    cdef public Call call
    cdef public NamedRequest request
    cdef public str state
    cdef public object execution, timer, turned_away_at, note, thread, pause, member, flow, readers
    cdef public bint is_judged, is_closing
