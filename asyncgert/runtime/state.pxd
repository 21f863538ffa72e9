cimport cython

from asyncgert.scheduler.run cimport Run


@cython.final
cdef class Scope:
    cdef public object state, runner, started
    cdef public Scope parent
    cdef public Run run
    cdef public tuple recorders
    cdef public bint is_detached, is_shared


cpdef Scope live_scope()


@cython.final
cdef class SessionState:
    cdef public object session, resources, device, device_tracing, loop, loop_thread, run_numbers, unloads
    cdef public str status
    cdef public dict scopes
    cdef public Py_ssize_t loads, own_runs
    cdef public bint is_draining
    cdef object _why_stopped, _work_ended
    cdef list _unseen
    cdef dict _nested

    cpdef require_open(self)
    cpdef admit(self)
    cpdef run_started(self, Scope scope)
    cpdef run_ended(self, Scope scope)


cdef _running_loop()
