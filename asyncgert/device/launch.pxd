cimport cython

from asyncgert.device.core.operation cimport Operation
from asyncgert.device.state cimport DeviceState

cpdef tuple checked_operands(DeviceState device, operands, str role, bint reaches_peers=*)

@cython.locals(device=DeviceState)
cpdef execute(Operation op)

cdef _refuse_unstarted(result)
cdef _call_on_arrays(DeviceState device, fn, Operation op)
cdef _read_only(array)
