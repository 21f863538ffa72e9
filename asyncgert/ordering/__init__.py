"""The checker: what happens before what on a device, and the findings where nothing says.

Start at `checker.py`, which follows one race from its two launches to its fix.
"""
