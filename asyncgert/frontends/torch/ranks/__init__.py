"""Checking a program whose ranks are processes. Nothing here imports torch.

Each rank has a check of its own, which finds its races. What needs all the ranks is done in the process that
started them:

    launch.py     starts the processes
    job.py        hears from them, and decides when they must stop; `rank.py` is one of them
    output.py     labels what they print
    outcome.py    makes one report of theirs
    judge.py      carries the values between them, and finds their hangs and mismatches
    messages.py   what a rank tells its job, and hears back

A rank's own side is in `../distributed/` and `../processes.py`.
"""
