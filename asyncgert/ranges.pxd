cimport cython

cpdef list overlapping(entries, start, stop)

@cython.locals(begin=Py_ssize_t, done=Py_ssize_t, first=Py_ssize_t, end=Py_ssize_t)
cpdef assign(entries, ranges, value)

cdef tuple _window(entries, start, stop, Py_ssize_t low)
