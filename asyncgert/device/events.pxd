cimport cython

from asyncgert.device.core.operation cimport Operation, SignalHandle
from asyncgert.device.state cimport DeviceState


cdef class Marker(SignalHandle):
    cdef public object quota, resource, captured, unused_record
    cdef public DeviceState device_state
    cdef public Operation latest_record


@cython.locals(marker=Marker)
cpdef prepare_record(Operation op)

@cython.locals(marker=Marker)
cpdef prepare_wait(Operation op)
