"""Runs a plan: which step goes next, on which worker, and under which keys."""
