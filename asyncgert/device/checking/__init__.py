"""Tells the checker of a device's operations, in the checker's terms. Start at `observer.py`."""

from asyncgert.device.checking.observer import Checking

__all__ = ["Checking"]
