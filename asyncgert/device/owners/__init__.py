"""Whose work and resources they are, and how many a device has to give."""
