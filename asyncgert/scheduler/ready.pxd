cimport cython

from asyncgert.scheduler.attempt cimport Attempt
from asyncgert.scheduler.plan cimport Step
from asyncgert.scheduler.stepper cimport Stepper


cdef class WorkerState:
    cdef public Step step
    cdef public Attempt attempt
    cdef public double since
    cdef public bint is_suspended
    cdef public Stepper stepper
    cdef public object task


@cython.final
cdef class ReadyList:
    cdef public list items
    cdef public dict workers, containers
    cdef public Py_ssize_t idle_workers
    cdef public object start_worker
    cdef double _max_workers

    cpdef push(self, item)
    cpdef keep(self, item, bint last=*)
    cpdef worker_suspends(self, bint on_future)
    cpdef ensure_worker(self, double idle=*)
    cpdef bint start_worker_for(self, item) except -1
    cpdef bint is_overstaffed(self) except -1
