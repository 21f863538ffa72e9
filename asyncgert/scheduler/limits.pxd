cimport cython


@cython.final
cdef class Entry:
    cdef public object limit
    cdef public double slots, since, waited
    cdef public long long granted, refused, released, waiting

    cpdef add_waiting(self, long long count, double now)
