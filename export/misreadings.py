"""Where Unity's importers go wrong on operators that are each sound, as they optimise a graph."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..envs.unity.versions import Engine
from .nodes import Node, is_batch

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class Link(NamedTuple):
    """Two neighbours that `engine` merges into something else."""

    source: Node
    user: Node
    engine: Engine


def fragile_links(graph: list[Node]) -> Iterator[Link]:
    users = _users(graph)
    for user in graph:
        for source in user.inputs:
            # Barracuda 2.0 merges two transposes even if something else needs the first.
            is_shared = _transposes(source) and _transposes(user) and len(users[source.key]) > 1
            if is_shared or _spoils_kernel(source, user) or _passes_for_bias(source, user):
                yield Link(source, user, "barracuda")
            if _flips_offset(source, user):
                yield Link(source, user, "sentis")


def mistaken_layouts(graph: list[Node]) -> list[Node]:
    """What Barracuda would drop, in the belief that the model came from a channel-last library.

    It spreads "channels first" from each Conv along the links, both ways, and stops where a node
    seems to lead to channels last. Such a node is safe only if it is reached from its other side.
    """
    users, pending = _users(graph), [node for node in graph if node.op == "Conv"]
    reached = {node.key for node in pending}
    while pending:
        node = pending.pop()
        ahead = [x for x in users[node.key] if _seeming_move(x) != TO_CHANNELS_LAST]
        behind = [x for x in node.inputs if x.inputs and _seeming_move(x) != TO_CHANNELS_FIRST]
        pending += [x for x in ahead + behind if x.key not in reached]
        reached.update(x.key for x in ahead + behind)
    return [node for node in graph if reached and node.key not in reached and _seeming_move(node)]


def _users(graph: list[Node]) -> dict[bytes, list[Node]]:
    users = defaultdict(list)
    for node in graph:
        for source in node.inputs:
            users[source.key].append(node)
    return users


def _seeming_move(node: Node) -> tuple[int, ...] | None:
    for order in (TO_CHANNELS_LAST, TO_CHANNELS_FIRST):
        if node.op == "Transpose" and tuple(node.attributes.get("perm", ())) == order:
            return order
        if node.op == "Reshape" and len(node.shape) == 4 and is_batch(node.shape[0]):
            before = (*node.inputs[0].shape, 1, 1, 1, 1)
            if node.shape[1:] == tuple(before[axis] for axis in order[1:]):
                return order
    return None


def _transposes(node: Node) -> bool:
    """Whether Barracuda's own form of it starts and ends with a transpose."""
    return node.op in ("Reshape", "Transpose") or (node.op == "Softmax" and len(node.shape) > 2)


def _operand(node: Node, *ops: str) -> np.ndarray | None:
    """The constant of a node that is one of `ops`."""
    values = [x.value for x in node.inputs if x.value is not None]
    return values[0] if node.op in ops and values else None


def _spoils_kernel(source: Node, user: Node) -> bool:
    """Barracuda folds a run of constant sums and products into the Conv at either end of it."""
    pair = source, user
    constants = [_operand(node, "Add", "Mul") for node in pair]
    if any(x is None and node.op != "Conv" for x, node in zip(constants, pair, strict=True)):
        return False
    is_depthwise = any(node.attributes.get("group", 1) != 1 for node in pair)
    # It takes a constant that varies along the width alone for one value per channel.
    is_row = len(user.shape) == 4 and any(
        x is not None and x.size > 1 and x.size == x.shape[-1] for x in constants
    )
    # An offset that has moved into the bias is added to the padding as well.
    offset = _operand(source, "Add")
    is_padded = offset is not None and offset.size == 1 and any(user.attributes.get("pads", ()))
    return is_depthwise or is_row or is_padded


def _passes_for_bias(source: Node, user: Node) -> bool:
    """Barracuda takes a sum or a difference after a dense layer on a sequence for its bias."""
    if source.op != "MatMul" or len(source.shape) != 3 or user.op not in ("Add", "Sub"):
        return False
    if (other := _operand(user, "Add", "Sub")) is None:
        return all(x.key == source.key for x in user.inputs)
    return other.ndim == 0 or (other.ndim == 1 and user.op == "Sub")


def _flips_offset(source: Node, user: Node) -> bool:
    """Sentis 1.2 fails to simplify a - (x + b)."""
    is_offset = _operand(source, "Add") is not None or (
        source.op == "Sub" and source.inputs[1].value is not None
    )
    return is_offset and user.op == "Sub" and user.inputs[0].value is not None
