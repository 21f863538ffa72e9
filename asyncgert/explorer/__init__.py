"""Running a scenario under many schedules, on a deterministic event loop.

Everything that could differ between two runs is made a numbered choice (`choices.py`). A strategy makes the
choices, the interleaver acts on them, and the harness turns one run into an outcome. `campaign.py` does that
many times, and shrinks each schedule that shows a finding. Start reading at `choices.py`.
"""

from asyncgert.explorer.campaign import explore, replay

__all__ = ["explore", "replay"]
