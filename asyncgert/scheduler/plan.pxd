cimport cython


cdef class Call:
    cdef public object node, facts, fn, gather, timeout
    cdef public Py_ssize_t slot
    cdef public tuple drops
    cdef public bint has_keys, is_direct, is_guarder

    cpdef store(self, list values, result)


@cython.final
cdef class Step(Call):
    cdef public Py_ssize_t counter, index, arity, first, second
    cdef public bint is_plain, is_root
    cdef public tuple frees, shares, unlocks, joins, opens, readers, rest, plans
    cdef public object alone


@cython.final
cdef class Plan:
    cdef public object frame
    cdef public list initial, steps, counts
    cdef public tuple parameters, captures, phases, leaves, roots


@cython.final
cdef class Activation:
    cdef public Plan plan
    cdef public list values, counts
    cdef public Py_ssize_t remaining
    cdef public object on_phase_end
    cdef public tuple position

    cpdef list stages(self)
