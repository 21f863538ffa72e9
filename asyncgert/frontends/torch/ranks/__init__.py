"""Checking a program whose ranks are processes. Nothing here imports torch.

Each rank has a check of its own, which finds its races. What needs all the ranks is done in the process that
started them:

    job.py        starts and stops the processes, labels their output, and makes one report of theirs
    judge.py      carries the values between them, and finds their hangs and mismatches
    messages.py   what a rank tells those two, and hears back

A rank's own side is in `../distributed/` and `../processes.py`.
"""
