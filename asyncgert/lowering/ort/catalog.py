"""Which operators the installed onnxruntime has, and under which opset it runs each."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as native

from asyncgert.graph.compute import Operator
from asyncgert.lowering.control import is_control_flow
from asyncgert.ops.registry import has_users_body

PROVIDER = "CPUExecutionProvider"

Opsets = Mapping[str, int]  # by domain

# These versions only admit more ranks or types, so the one before means the same wherever it runs at all.
_ONLY_WIDENED = {("Gemm", 29), ("GatherND", 29)}


class _Catalog(NamedTuple):
    schemas: dict[tuple[str, str], list[Any]]  # by domain and type, the newest first
    kernels: dict[tuple[str, str], set[tuple[int, int]]]  # the first and last version that each serves
    newest: dict[str, int]  # the opset of each domain


@functools.cache
def _catalog() -> _Catalog:
    catalog = _Catalog(defaultdict(list), defaultdict(set), {})
    for each in sorted(native.get_all_operator_schema(), key=lambda each: -each.since_version):
        catalog.schemas[each.domain, each.name].append(each)
        catalog.newest.setdefault(each.domain, each.since_version)
    for kernel in native.get_all_opkernel_def():
        if kernel.provider == PROVIDER:
            catalog.kernels[kernel.domain, kernel.op_name].add(kernel.version_range)
    return catalog


@functools.lru_cache(maxsize=4096)
def schema(type: str, opset: int, domain: str) -> Any:
    """onnxruntime's description of the operator, or None if it cannot run it for any element type."""
    schemas, kernels, newest = _catalog()
    found = next((each for each in schemas.get((domain, type), ()) if each.since_version <= opset), None)
    if found is None or found.deprecated:
        return None
    if onnx.defs.has(type, opset, domain):
        standard: Any = onnx.defs.get_schema(type, opset, domain)
        if standard.since_version > newest[domain] and (type, standard.since_version) not in _ONLY_WIDENED:
            return None  # it has changed since this onnxruntime was released
        if standard.has_function or standard.has_context_dependent_function:
            return found  # which needs no kernel, as it can be spelled in other operators
    has_kernel = any(first <= found.since_version <= last for first, last in kernels.get((domain, type), ()))
    return found if has_kernel else None


def takes(node: Operator) -> bool:
    """Whether onnxruntime is to compute the node. A body that the user has registered comes first."""
    use = node.type, node.opset, node.domain
    return schema(*use) is not None and (is_control_flow(node) or not has_users_body(*use))


def runs_older_version(node: Operator) -> bool:
    """Whether onnxruntime has only an earlier form of the operator, which may refuse this node's inputs."""
    found = schema(node.type, node.opset, node.domain)
    widened = (since for type, since in _ONLY_WIDENED if (node.domain, node.type) == ("", type))
    return any(found.since_version < since <= node.opset for since in widened)


def common_opsets(nodes: Iterable[Operator]) -> Opsets:
    """One onnxruntime model has one opset for each domain. These are the ones that most of the nodes have."""
    uses = Counter((node.domain, node.opset) for node in nodes if takes(node))
    return {domain: min(opset, _catalog().newest[domain]) for (domain, opset), _ in uses.most_common()[::-1]}


def fits(node: Operator, opsets: Opsets) -> bool:
    """Whether onnxruntime takes the node, and it keeps its meaning under these opsets."""
    own = schema(node.type, node.opset, node.domain)
    return takes(node) and schema(node.type, opsets[node.domain], node.domain) is own
