cimport cython

cpdef double perf_counter() noexcept
cpdef run_in(context, fn, argument)


@cython.final
cdef class Stepper:
    cdef public object result, stepped
    cdef bint _is_running

    cpdef close(self)
