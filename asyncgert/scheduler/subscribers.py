"""Telling subscribers, without letting one of them break a run."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

from asyncgert.hooks import Subscriber

logger = logging.getLogger("asyncgert")


class Audience:
    def __init__(self, subscribers: Iterable[Subscriber]) -> None:
        self.subscribers = tuple(subscribers)

    def tell(self, event: str, *args: Any) -> None:
        for subscriber in self.subscribers:
            try:
                getattr(subscriber, event)(*args)
            except Exception:
                logger.exception("The subscriber %r failed in %s and is disabled", subscriber, event)
                self.subscribers = tuple(other for other in self.subscribers if other is not subscriber)
