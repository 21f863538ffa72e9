"""When each guarder of one frame may run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise

from asyncgert.graph.draft import DraftNode, Holder


class Lifetimes:
    """Who needs each value of a frame, directly or through an alias."""

    def __init__(self) -> None:
        self.guarders: defaultdict[Holder, list[DraftNode]] = defaultdict(list)
        self._refers_to: defaultdict[Holder, list[Holder]] = defaultdict(list)
        self._aliases: defaultdict[Holder, list[Holder]] = defaultdict(list)

    def add_alias(self, alias: Holder, targets: Iterable[Holder]) -> None:
        for target in targets:
            self._refers_to[alias].append(target)
            self._aliases[target].append(alias)

    def kept_alive_by(self, values: Iterable[Holder]) -> list[Holder]:
        """These values and all that they alias."""
        kept = dict.fromkeys(values)
        unseen = list(kept)
        while unseen:
            targets = [target for target in self._refers_to.get(unseen.pop(), ()) if target not in kept]
            kept.update(dict.fromkeys(targets))
            unseen += targets
        return list(kept)

    def shared_aliases(self) -> list[Holder]:
        """Unguarded aliases of several resources. Given a guarder each, their users are listed only once."""
        visits: Counter[Holder] = Counter()
        unseen = [resource for resource, guarders in self.guarders.items() if guarders]
        while unseen:
            for alias in dict.fromkeys(self._aliases.get(unseen.pop(), ())):
                if not self.guarders.get(alias):
                    visits[alias] += 1
                    if visits[alias] == 1:
                        unseen.append(alias)
        return [alias for alias, count in visits.items() if count > 1 and alias.node is not None]

    def releases(
        self, uses: Iterable[tuple[Holder, DraftNode]]
    ) -> Iterable[tuple[DraftNode, list[DraftNode]]]:
        """Each guarder, with the nodes that it must wait for."""
        if not self.guarders:
            return
        users_of: defaultdict[Holder, list[DraftNode]] = defaultdict(list)
        for value, user in uses:
            users_of[value].append(user)
        for resource, guarders in self.guarders.items():
            if guarders:
                # Several guarders of one resource unwind like a stack.
                needing = self._needing(resource, users_of)
                yield guarders[-1], [user for user in needing if user not in guarders]
                for earlier, later in pairwise(guarders):
                    yield earlier, [later]

    def _needing(self, resource: Holder, users_of: Mapping[Holder, list[DraftNode]]) -> list[DraftNode]:
        users: list[DraftNode] = []
        unseen, seen = [resource], {resource}
        while unseen:
            value = unseen.pop()
            if value is not resource and self.guarders.get(value):
                # Its guarder stands for all its users, which keeps a chain of guarded aliases linear.
                users.append(self.guarders[value][0])
                continue
            users += users_of.get(value, ())
            aliases = [alias for alias in self._aliases.get(value, ()) if alias not in seen]
            seen.update(aliases)
            unseen += aliases
        return users
