cimport cython


cdef class Line:
    cdef public object first
    cdef dict _entries
    cdef list _heap
    cdef object _queue

    cpdef add(self, waiter)
    cpdef remove(self, waiter)
    cpdef bint has_one_before(self, waiter) except -1

    @cython.locals(heap=list)
    cdef _find_first(self)
