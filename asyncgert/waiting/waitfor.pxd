cdef class Party:
    pass
