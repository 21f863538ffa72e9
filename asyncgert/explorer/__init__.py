"""Running a scenario under many schedules, on a deterministic event loop."""

from asyncgert.explorer.campaign import explore, replay

__all__ = ["explore", "replay"]
