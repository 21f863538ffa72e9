cimport cython

from asyncgert.device.checking.counterparts cimport Counterparts
from asyncgert.device.core.operation cimport Operation
from asyncgert.device.events cimport Marker
from asyncgert.ordering.clocks cimport CheckedOp
from asyncgert.ordering.happens_before cimport HappensBefore


cdef frozenset _OWN_RULES


@cython.final
cdef class Checking(Counterparts):
    cdef dict __dict__
    cdef object __weakref__
    cdef object _collectives, _bits, _room
    cdef HappensBefore _order
    cdef bint _is_halted
    cdef list _last_of_closed, _before_default

    cpdef submitted(self, Operation op)

    @cython.locals(checked=CheckedOp)
    cpdef finished(self, Operation op)

    @cython.locals(earlier=Operation)
    cdef list _followed_by(self, Operation op)

    cdef _enqueued(self, Operation op)

    @cython.locals(marker=Marker, is_wait=bint)
    cdef bint _give_role(self, CheckedOp checked, Operation op) except -1
