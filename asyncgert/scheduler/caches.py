"""Cached calls: a look in the store, and on a miss one execution for all the equal calls that overlap."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from asyncgert.errors import InputError, KernelError
from asyncgert.graph import MISSING, Kernel, Node
from asyncgert.graph.digest import NoDigestError
from asyncgert.graph.sharing import Store, entry_of
from asyncgert.scheduler.failure import summary
from asyncgert.scheduler.request import essential
from asyncgert.scheduler.sharing import Member, Shared


def join_cache(member: Member) -> None:
    node, cache = member.node, member.node.cache
    assert cache is not None and isinstance(node.action, Kernel)
    try:
        entry = entry_of(cache, node.action.fn, member.args, member.kwargs)
    except NoDigestError as error:
        what = "its arguments have" if cache.key is None else "its `key` returned"
        raise InputError(
            f"the cache of {node} cannot tell calls apart, as {what} {error}; pass ag.Cache(store, key=...) "
            "with a function of the arguments that returns plain data"
        ) from None
    if (shared := member.run.resources.sharing.joinable.get(name := (id(cache.store), entry))) is not None:
        member.announce("cache", "joined")
        return shared.add(member)  # type: ignore[no-any-return]
    try:
        value = cache.store[entry]
    except KeyError:
        value = MISSING
    except Exception as error:
        raise _store_failed(node, "read from", error) from error
    member.announce("cache", "miss" if value is MISSING else "hit")
    if value is MISSING:
        Miss(name, member, cache.store, entry)
    else:
        member.finish(value)
    return None


class Miss(Shared):
    part = "cache"

    def __init__(self, name: Hashable, first: Member, store: Store, entry: str) -> None:
        super().__init__(name, first)
        self._first, self._store, self._entry = first, store, entry
        self.context.run(essential.set, first.essential)
        self.add(first)
        self.begin(first.args, first.kwargs)

    def may_leave(self, member: Member) -> bool:
        return member is not self._first  # whose arguments it uses

    def hand_out(self, value: Any, error: BaseException | None) -> None:
        assert self.run is not None
        if self.run.is_stopping or error is not None:
            value = MISSING  # it may be wrong, as its device work was given up
        else:
            try:
                self._store[self._entry] = value
            except Exception as further:
                for member in list(self.members):
                    member.finish(error=_store_failed(member.node, "write to", further))
        for member, own_error in zip(list(self.members), self.errors_for_all(error), strict=True):
            member.finish(value, own_error, is_kernels=True)


def _store_failed(node: Node, verb: str, cause: Exception) -> KernelError:
    error = KernelError(
        f"the cache of {node} could not {verb} its store: {summary(cause)}; mend the store, or give the "
        "cache one that can hold this kernel's results"
    )
    error.__cause__ = cause
    return error
