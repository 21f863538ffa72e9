from asyncgert.waiting.holding cimport Hold, blocked_holds, holds_anything
from asyncgert.waiting.line cimport Line


cdef class Key:
    cdef public object name
    cdef public double limit
    cdef public dict holders, waiters, on_room
    cdef public Line line, reservers

    cpdef bint has_room(self) except -1
    cpdef bint has_slot_for(self, request) except -1
    cpdef favoured(self)


cdef class Request(Hold):
    cdef public list keys
    cdef public tuple order, blocks
    cdef public bint waiting
    cdef public Key stands_at
    cdef public object convoy, error, lock, on_decided

    cpdef list lacking(self)
    cpdef bint is_nested(self) except -1
    cpdef tuple holds_of_asker(self)
    cpdef on_wait_start(self, lacking)
    cpdef on_wait_end(self, released_by)
