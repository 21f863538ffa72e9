"""Turning a ComputeGraph into an ExecuteGraph."""

from asyncgert.lowering.attached import assign_attached_events
from asyncgert.lowering.model import check_operators, lower
from asyncgert.lowering.passes import PassDump

__all__ = ["PassDump", "assign_attached_events", "check_operators", "lower"]
