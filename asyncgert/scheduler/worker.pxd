cimport cython

from asyncgert.scheduler.plan cimport Activation, Step
from asyncgert.scheduler.ready cimport WorkerState
from asyncgert.scheduler.run cimport Run
from asyncgert.scheduler.stepper cimport Stepper, perf_counter, run_in


@cython.final
cdef class Worker(WorkerState):
    cdef public Run run
    cdef object _first

    cdef _new_stepper(self)
    cdef _report_blocking(self, context, double seconds)
    cdef _begin_pause(self, is_idle)
    cdef _end_pause(self, is_idle)
