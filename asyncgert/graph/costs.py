"""What a request pays to the rates of its keys."""

from collections.abc import Collection, Mapping
from typing import Any

from asyncgert.errors import GraphError


def covers(name: str, key: str) -> bool:
    """Whether `name` is that key, or a pattern such as "tenant:*" for it."""
    return name == key or (name.endswith(":*") and key.startswith(name[:-1]))


def check_cost_names(cost: Mapping[str, Any], keys: Collection[str], has_other_keys: bool = False) -> None:
    if not isinstance(cost, Mapping):
        raise GraphError(f"cost must be a dict from keys to units, such as {{'llm': 5}}, not {cost!r}")
    for name in cost:
        if not isinstance(name, str):
            raise GraphError(f"a cost is for {name!r}; name the key, or a pattern such as 'tenant:*'")
        if not (has_other_keys or any(covers(name, key) for key in keys)):
            raise GraphError(
                f"a cost is for {name!r}, which is not among the keys {list(keys)}; add it there"
            )
