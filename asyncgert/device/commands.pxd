cimport cython

from asyncgert.device.core.operation cimport StreamHandle
from asyncgert.device.events cimport Marker
from asyncgert.device.launch cimport checked_operands
from asyncgert.device.state cimport DeviceState


cdef class Commands(StreamHandle):
    cdef public DeviceState _device

    @cython.locals(marker=Marker)
    cdef Marker _checked_marker(self, event, bint or_peers=*)
