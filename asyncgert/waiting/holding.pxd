cimport cython

from asyncgert.waiting.waitfor cimport Party


cdef class Hold(Party):
    cdef public object loop
    cdef public bint active
    cdef public dict waits


@cython.final
cdef class _Entry:
    cdef public Hold hold
    cdef public object task
    cdef public _Entry outer
    cdef public Py_ssize_t until_sweep


cdef object _shared, _personal

@cython.locals(inner=_Entry)
cdef list _live(_Entry entry)

cdef list _held_by_this_task()
cpdef enter(Hold hold, bint this_task_only=*)

@cython.locals(entry=_Entry)
cpdef bint holds_anything() except -1

cpdef tuple blocked_holds()
cpdef delegate(bint with_progress=*)
