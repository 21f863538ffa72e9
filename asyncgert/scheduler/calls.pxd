cimport cython

from asyncgert.scheduler.attempt cimport Attempt
from asyncgert.scheduler.plan cimport Activation, Call, Step
from asyncgert.scheduler.run cimport Run
from asyncgert.scheduler.stepper cimport perf_counter

cpdef report_start(Run run, Attempt attempt)
cpdef report_end(Run run, Attempt attempt, error)
cpdef make_calls(Run run, Attempt attempt)


@cython.final
cdef class Calls:
    cdef Run run
    cdef Attempt attempt
    cdef list _values
    cdef object _rest
