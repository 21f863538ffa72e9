cimport cython

cdef enum:
    SLOTS = 8192


@cython.final
cdef class Places:
    cdef object _answer_at, _otherwise
    cdef list _codes, _answers
    cdef int _instructions[SLOTS]
