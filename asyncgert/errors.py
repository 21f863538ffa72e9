"""The library's own errors. A kernel's exception is never wrapped in one of these."""

from typing import Any


class Error(Exception):
    """The base of every error that asyncgert raises on its own account."""


class GraphError(Error):
    """A graph was built wrongly, or does not fit the session that loads it."""

    def __init__(self, problem: str, location: object = None) -> None:
        super().__init__(problem if location is None else f"{problem} (at {location})")
        self.problem = problem
        """The message, without the line that it cites."""


class GraphWarning(UserWarning):
    """A graph builds and runs, but surely not as it was meant to, as with a holder in an f-string."""


class ModelError(GraphError):
    """A model cannot be read or lowered."""


class ArgumentError(Error, ValueError):
    """An option of a session or a run is unknown or out of range."""


class FeedError(Error):
    """The feeds, `out` arrays or const data do not fit the graph."""


class KernelError(Error, RuntimeError):
    """A kernel ended in a way that cannot be passed on as it is, such as a stray `CancelledError`."""


class InputError(KernelError, TypeError):
    """A node cannot use a value that it got at run time, such as a key that is not a string."""


class DeadlockError(Error):
    """A wait can never end."""

    def __init__(self, message: str, cycle: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.cycle = cycle
        """A line for each party, which waits for the next."""
        self.problem = message
        """Who waits for whom, in words."""
        self.remedy = ""
        """What to change. The message has both."""
        self.finding: Any = None
        """The `ag.Finding` that a checked device lists for it, or None."""


class OverloadedError(Error):
    """A request was refused, as `max_waiting` others already wait for one of its keys."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key
        """The key whose queue is full."""


class StalledError(Error, TimeoutError):
    """A flow's reader kept its generator paused for longer than `max_pause`."""


class StateError(Error, RuntimeError):
    """An object was used before it was opened, after it was closed, or from the wrong event loop."""


class EndOfSequence(Error):
    """Raised by a kernel whose input has run out. It ends the run and reaches the caller untouched."""


class DeviceError(Error):
    """Work failed on the device. The kernel's or callback's own exception is the `__cause__`."""

    finding: Any = None
    """The `ag.Finding` for a mismatched collective or an illegal call in a capture, or None."""


class ExhaustedError(DeviceError):
    """The device has no stream, event, notify or memory left. It stays usable."""


class CaptureError(DeviceError, RuntimeError):
    """A call is illegal during a capture, or the graph's capture has failed. The device stays usable."""


class DeviceArgumentError(DeviceError, ValueError):
    """A device call was refused because of its arguments, and changed nothing."""


class TraceError(Error, ValueError):
    """A file is not a trace that can be read, or a trace lacks what was asked of it."""


class ScenarioError(Error, ValueError):
    """A scenario cannot be explored as asked: it is not deterministic, does real I/O or never ends."""


class ScheduleError(Error, ValueError):
    """A schedule string is garbled, is of another version, or does not fit the scenario."""


class UnsupportedError(Error):
    """A program cannot be checked: it needs something that is not modelled."""


class MissingExtraError(Error, ImportError):
    """A feature needs an optional dependency that is not installed. The message says how to install it."""
