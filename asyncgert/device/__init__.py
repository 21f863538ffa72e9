"""A simulated accelerator: streams, events and memory on one virtual clock."""

from asyncgert.device.capture import GraphPool
from asyncgert.device.collectives.communicator import Communicator
from asyncgert.device.device import Device
from asyncgert.device.events import Event, Notify
from asyncgert.device.lease import Lease
from asyncgert.device.memory.buffer import Buffer, HostBuffer
from asyncgert.device.profile import DeviceProfile
from asyncgert.device.replay import CapturedGraph
from asyncgert.device.stream import Stream

__all__ = [
    "Buffer",
    "CapturedGraph",
    "Communicator",
    "Device",
    "DeviceProfile",
    "Event",
    "GraphPool",
    "HostBuffer",
    "Lease",
    "Notify",
    "Stream",
]
