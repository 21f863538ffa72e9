cimport cython

from asyncgert.scheduler.attempt cimport Attempt
from asyncgert.scheduler.flow cimport Flow
from asyncgert.scheduler.run cimport Run
from asyncgert.scheduler.stepper cimport perf_counter


@cython.final
cdef class Producer:
    cdef Run run
    cdef Attempt attempt
    cdef Flow flow
    cdef object _items, _thread, _context
