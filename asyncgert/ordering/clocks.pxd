cimport cython


@cython.final
cdef class CheckedStream:
    cdef public object number, name, device, page, book
    cdef public CheckedOp last, empty_wait
    cdef public long long settled, awaited, last_effect
    cdef public bint closed
    cdef public dict clock
    cdef public tuple origin


@cython.final
cdef class CheckedOp:
    cdef public CheckedStream stream
    cdef public object name, site, replayed, accesses, bit, replayed_pool, interval, after
    cdef public long long op_id, index, missing, last_effect
    cdef public str role
    cdef public list followers
    cdef public dict clock
    cdef public tuple origin

    cpdef bint follows(self, CheckedOp earlier) except -1
    cdef bint knows(self, tuple origin) except -1
    cpdef learn_from(self, CheckedOp earlier)


@cython.locals(page=dict)
cpdef bint has_seen(dict clock, CheckedStream stream, long long index) except -1

@cython.locals(book=dict, page=dict)
cpdef dict advance(dict clock, CheckedOp op)

cpdef dict join(dict mine, dict theirs)

@cython.locals(own=dict, page=dict, stream=CheckedStream)
cdef dict _join_books(dict mine, dict theirs)

@cython.locals(book=dict, old_book=dict, page=dict, stream=CheckedStream, index=cython.longlong)
cpdef settle(dict clock, dict already_settled)

@cython.locals(stream=CheckedStream, index=cython.longlong)
cpdef bint _is_unsettled(dict page) except -1
