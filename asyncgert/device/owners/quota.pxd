cimport cython

from asyncgert.device.core.engine cimport Engine
from asyncgert.device.core.operation cimport Operation
from asyncgert.waiting.waitfor cimport Party


cdef class Quota(Party):
    cdef public object plural, limit, on_release
    cdef public dict holders


@cython.final
cdef class EventSlots(Quota):
    cdef Engine _engine
    cdef object _streams, _give_back, _slotless
    cdef Py_ssize_t _in_flight

    cpdef take_for(self, Operation record)
    cpdef bint _end_record(self, Operation record) except -1
