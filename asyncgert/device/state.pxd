cimport cython

from asyncgert.device.core.engine cimport Engine
from asyncgert.device.core.operation cimport Operation, StreamState
from asyncgert.device.owners.quota cimport EventSlots


@cython.final
cdef class DeviceState:
    cdef object __weakref__
    cdef public object handle, peers, index, profile, driver, caller, host, stream_quota, notify_quota
    cdef public object default_rule, faults, launch_failures, alloc_failures, on_stream_done, on_pool_released
    cdef public Engine engine
    cdef public StreamState host_stream
    cdef public EventSlots event_slots
    cdef public dict streams
    cdef public bint closed
    cdef object _branch_streams, _still_needed

    cpdef admit(self, StreamState stream=*)

    cpdef Operation submit(
        self, StreamState stream, str kind, site, subject=*, prepare=*, action=*, label=*, duration=*,
        tuple reads=*, tuple writes=*, bint is_admitted=*
    )
