cimport cython

cpdef double perf_counter() noexcept


@cython.final
cdef class Stepper:
    cdef public object result, stepped
    cdef bint _is_running

    cpdef close(self)
