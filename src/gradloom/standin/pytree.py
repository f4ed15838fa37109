"""`torch.utils._pytree`: the leaves of nested containers, to which libraries add their own."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

__all__ = [
    "SUPPORTED_NODES", "Context", "LeafSpec", "MappingKey", "PyTree", "SequenceKey", "TreeSpec",
    "_dict_flatten", "_dict_flatten_with_keys", "_dict_unflatten", "_get_node_type",
    "_register_pytree_node", "register_pytree_node", "tree_all", "tree_any", "tree_flatten",
    "tree_is_leaf", "tree_iter", "tree_leaves", "tree_map", "tree_map_", "tree_map_only",
    "tree_structure", "tree_unflatten",
]  # fmt: skip

Context = PyTree = Any
_IsLeaf = Callable[[Any], bool] | None


class NodeDef(NamedTuple):
    type: Any
    flatten_fn: Callable[[Any], tuple[list[Any], Any]]
    unflatten_fn: Callable[[Iterable[Any], Any], Any]


class SequenceKey(NamedTuple):
    idx: int


class MappingKey(NamedTuple):
    key: Any


SUPPORTED_NODES: dict[Any, NodeDef] = {}


def register_pytree_node(cls: Any, flatten_fn: Any, unflatten_fn: Any, **for_export: Any) -> None:
    SUPPORTED_NODES[cls] = NodeDef(cls, flatten_fn, unflatten_fn)


def _dict_flatten(mapping: Any) -> tuple[list[Any], Any]:
    return list(mapping.values()), list(mapping)


def _dict_flatten_with_keys(mapping: Any) -> tuple[list[Any], Any]:
    return [(MappingKey(key), value) for key, value in mapping.items()], list(mapping)


def _dict_unflatten(values: Iterable[Any], keys: Any) -> dict[Any, Any]:
    return dict(zip(keys, values))


_register_pytree_node = register_pytree_node
register_pytree_node(tuple, lambda x: (list(x), None), lambda values, _: tuple(values))
register_pytree_node(list, lambda x: (list(x), None), lambda values, _: list(values))
register_pytree_node(NamedTuple, lambda x: (list(x), type(x)), lambda values, kind: kind(*values))
register_pytree_node(deque, lambda x: (list(x), x.maxlen), deque)
register_pytree_node(dict, _dict_flatten, _dict_unflatten)
register_pytree_node(
    OrderedDict, _dict_flatten, lambda values, keys: OrderedDict(zip(keys, values))
)
register_pytree_node(
    defaultdict,
    lambda x: (list(x.values()), (x.default_factory, list(x))),
    lambda values, context: defaultdict(context[0], zip(context[1], values)),
)


@dataclass
class TreeSpec:
    """A tree without its leaves. A leaf's `type` is None."""

    type: Any = None
    context: Any = None
    children_specs: tuple[TreeSpec, ...] = ()

    def is_leaf(self) -> bool:
        return self.type is None

    def children(self) -> list[TreeSpec]:
        return list(self.children_specs)

    @property
    def num_children(self) -> int:
        return len(self.children_specs)

    @property
    def num_leaves(self) -> int:
        return self.is_leaf() + sum(child.num_leaves for child in self.children_specs)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        if len(leaves := list(leaves)) != self.num_leaves:
            raise ValueError(f"unflatten: expected {self.num_leaves} leaves, got {len(leaves)}")
        return self._built(iter(leaves))

    def _built(self, leaves: Iterator[Any]) -> Any:
        if self.is_leaf():
            return next(leaves)
        children = [child._built(leaves) for child in self.children_specs]
        return SUPPORTED_NODES[self.type].unflatten_fn(children, self.context)

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """What `tree` has where this has leaves."""
        if self.is_leaf():
            return [tree]
        if isinstance(tree, dict) and self.type in (dict, OrderedDict):
            children = [
                tree[key] for key in self.context if key in tree and len(tree) == len(self.context)
            ]
        else:
            children = SUPPORTED_NODES[self.type].flatten_fn(tree)[0]
        if len(children) != self.num_children:
            raise ValueError(f"tree_map: expected trees of one structure, got {tree!r:.80}")
        return [
            x
            for spec, child in zip(self.children_specs, children)
            for x in spec.flatten_up_to(child)
        ]


class LeafSpec(TreeSpec):
    pass


def _get_node_type(tree: Any) -> Any:
    is_named = isinstance(tree, tuple) and hasattr(tree, "_fields")
    return NamedTuple if is_named and type(tree) not in SUPPORTED_NODES else type(tree)


def tree_is_leaf(tree: Any, is_leaf: _IsLeaf = None) -> bool:
    return _get_node_type(tree) not in SUPPORTED_NODES or bool(is_leaf and is_leaf(tree))


def tree_flatten(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    if tree_is_leaf(tree, is_leaf):
        return [tree], LeafSpec()
    children, context = SUPPORTED_NODES[kind := _get_node_type(tree)].flatten_fn(tree)
    parts = [tree_flatten(child, is_leaf) for child in children]
    leaves = [leaf for found, _ in parts for leaf in found]
    return leaves, TreeSpec(kind, context, tuple(spec for _, spec in parts))


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    return treespec.unflatten(leaves)


def tree_leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_iter(tree: Any, is_leaf: _IsLeaf = None) -> Iterator[Any]:
    return iter(tree_leaves(tree, is_leaf))


def tree_structure(tree: Any, is_leaf: _IsLeaf = None) -> TreeSpec:
    return tree_flatten(tree, is_leaf)[1]


def tree_map(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: _IsLeaf = None) -> Any:
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(map(func, leaves, *map(spec.flatten_up_to, rests)))


def tree_map_(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: _IsLeaf = None) -> Any:
    tree_map(func, tree, *rests, is_leaf=is_leaf)
    return tree


def tree_map_only(kinds: Any, /, func: Any, tree: Any, is_leaf: _IsLeaf = None) -> Any:
    is_test = callable(kinds) and not isinstance(kinds, type)
    applies = kinds if is_test else lambda x: isinstance(x, kinds)
    return tree_map(lambda x: func(x) if applies(x) else x, tree, is_leaf=is_leaf)


def tree_all(pred: Callable[[Any], bool], tree: Any, is_leaf: _IsLeaf = None) -> bool:
    return all(map(pred, tree_leaves(tree, is_leaf)))


def tree_any(pred: Callable[[Any], bool], tree: Any, is_leaf: _IsLeaf = None) -> bool:
    return any(map(pred, tree_leaves(tree, is_leaf)))
