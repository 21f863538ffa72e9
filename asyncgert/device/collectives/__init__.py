"""Collectives, sends and receives among peers. Start at `meeting.py`."""
