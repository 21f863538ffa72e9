cimport cython

from asyncgert.runtime.state cimport Scope, SessionState, live_scope
from asyncgert.scheduler.run cimport Run


@cython.final
cdef class Runner:
    cdef public SessionState state
    cdef public object name
    cdef public Py_ssize_t runs
    cdef object _run_ended, _max_workers, _init_work
    cdef bint _takes_device

    @cython.locals(parent=Scope, scope=Scope)
    cpdef Scope begin(self, part, options, members=*)


cpdef _enter(Scope scope, part)
