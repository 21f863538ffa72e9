cimport cython

from asyncgert.scheduler.parking cimport Parking
from asyncgert.scheduler.plan cimport Activation, Call, Step
from asyncgert.scheduler.ready cimport ReadyList
from asyncgert.scheduler.request cimport NamedRequest


@cython.final
cdef class Run:
    cdef object __weakref__
    cdef public object resources, loop, info, subscribers, context, new_worker, priority, numbers, chooser
    cdef public object queued, release_late
    cdef public ReadyList ready
    cdef public Parking parking
    cdef public bint is_stopping, is_yielding
    cdef public Py_ssize_t stages_ended
    cdef object _failures, _finished
    cdef list _stages

    cpdef bint should_skip(self, Step step, Activation activation) except -1
    cpdef NamedRequest new_request(self, names, owner, execution)
    cpdef new_execution(self, Call call, cause, position, attempt=*)
    cpdef retire(self, worker)
    cdef _finish_if_idle(self)
    cpdef start_phase(self, Activation activation, phase, cause)
    cpdef phase_ended(self, Activation activation, cause)
    cdef _next_stage(self, cause)
