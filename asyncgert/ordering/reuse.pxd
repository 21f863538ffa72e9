from asyncgert.ordering.clocks cimport CheckedOp, CheckedStream
from asyncgert.ordering.history cimport History


cdef class CheckedMemory:
    cdef public object name, nbytes, address, inherited, graph_pool, private_pool
    cdef public CheckedStream pool
    cdef public History history
    cdef public CheckedOp freed
    cdef public dict last_uses
    cdef Py_ssize_t _sweep_at

    cpdef bint note_use(self, CheckedOp op) except -1
