"""When each guarder of one frame may run: after the last node that needs its resource.

A node needs a resource if it reads the resource, or an *alias* of it. An alias is a value that refers to
another's memory, as `view.ref_from(buffer)` declares, and aliases may form chains:

    buffer <- view <- row         free(buffer) waits for the readers of all three

If an alias has a guarder itself, that guarder already waits for everything further down the chain, and the
resource's guarder waits only for it. This keeps the number of edges linear in the size of the graph.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise

from asyncgert.graph.draft import DraftNode, ValueHolder
from asyncgert.graph.toposort import reachable


class Lifetimes:
    """Who needs each value of a frame, directly or through an alias."""

    def __init__(self) -> None:
        self.guarders: dict[ValueHolder, list[DraftNode]] = {}  # in the order in which they were added
        self._refers_to: defaultdict[ValueHolder, list[ValueHolder]] = defaultdict(list)
        self._aliases: defaultdict[ValueHolder, list[ValueHolder]] = defaultdict(list)

    def add_alias(self, alias: ValueHolder, targets: Iterable[ValueHolder]) -> None:
        for target in targets:
            self._refers_to[alias].append(target)
            self._aliases[target].append(alias)

    def kept_alive_by(self, values: Iterable[ValueHolder]) -> list[ValueHolder]:
        """These values and all that they alias."""
        return reachable(values, lambda value: self._refers_to.get(value, ()))

    def shared_aliases(self) -> list[ValueHolder]:
        """The unguarded aliases that refer to several resources.

        Each resource's guarder would wait for all of such an alias's readers. The caller gives the alias a
        guarder that does nothing, so that they all wait for that one node instead.
        """
        visits: Counter[ValueHolder] = Counter()
        unseen = list(self.guarders)
        while unseen:
            for alias in dict.fromkeys(self._aliases.get(unseen.pop(), ())):
                if not self.guarders.get(alias):
                    visits[alias] += 1
                    if visits[alias] == 1:
                        unseen.append(alias)
        return [alias for alias, count in visits.items() if count > 1 and alias.node is not None]

    def releases(
        self, uses: Iterable[tuple[ValueHolder, DraftNode]]
    ) -> Iterable[tuple[DraftNode, list[DraftNode]]]:
        """Each guarder, with the nodes that it must wait for."""
        if not self.guarders:
            return
        users_of: defaultdict[ValueHolder, list[DraftNode]] = defaultdict(list)
        for value, user in uses:
            users_of[value].append(user)
        for resource, guarders in self.guarders.items():
            # Several guarders of one resource unwind like a stack.
            yield guarders[-1], [user for user in self._needing(resource, users_of) if user not in guarders]
            for earlier, later in pairwise(guarders):
                yield earlier, [later]

    def _needing(
        self, resource: ValueHolder, users_of: Mapping[ValueHolder, list[DraftNode]]
    ) -> list[DraftNode]:
        users: list[DraftNode] = []
        unseen, seen = [resource], {resource}
        while unseen:
            value = unseen.pop()
            if value is not resource and self.guarders.get(value):
                users.append(self.guarders[value][0])  # the one that runs last
                continue
            users += users_of.get(value, ())
            aliases = [alias for alias in self._aliases.get(value, ()) if alias not in seen]
            seen.update(aliases)
            unseen += aliases
        return users
