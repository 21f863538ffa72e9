cimport cython

from asyncgert.ordering.clocks cimport CheckedOp
from asyncgert.ranges cimport assign, overlapping


@cython.final
cdef class History:
    cdef list _writes, _reads
    cdef dict _writers, _parallel_reads
    cdef Py_ssize_t _until_sweep

    @cython.locals(accesses=list)
    cpdef tuple access(self, ranges, CheckedOp op, bint writes)

    @cython.locals(accesses=list)
    cdef tuple _write(self, ranges, CheckedOp op)

    @cython.locals(accesses=list, op=CheckedOp)
    cdef _sweep(self)

    cdef _drop_empty_readers(self)


cdef tuple _unordered(list accesses, ranges, CheckedOp op, bint are_writes)
