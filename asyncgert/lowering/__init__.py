"""Turning a ComputeGraph into an ExecuteGraph."""

from asyncgert.lowering.model import check_operators, lower

__all__ = ["check_operators", "lower"]
