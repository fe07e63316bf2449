"""Model SGLang's radix tree, which evicts its least recently used leaves."""

import heapq
from collections.abc import Generator
from dataclasses import dataclass, field

from scr.diff import common_prefix
from scr.pages.eviction import Clock
from scr.spans import Tokens


@dataclass(eq=False, slots=True)
class Node:
    tokens: Tokens
    parent: "Node | None"
    key: tuple[str, int]  # Among its parent's children: the salt and its first token.
    children: dict[tuple[str, int], "Node"] = field(default_factory=dict)
    used_at: int = 0
    has_state: bool = False


class Tree:
    def __init__(self, clock: Clock, hybrid: bool, nothing: Tokens) -> None:
        self.size = 0
        self._clock, self._hybrid = clock, hybrid
        self._root = Node(nothing, None, ("", 0))
        self._leaves: list[tuple[int, int, Node]] = []  # A heap, with entries that are outdated.
        self._pushed = self._nodes = 0

    def path(self, salt: str, tokens: Tokens) -> tuple[list[Node], int]:
        """Return the nodes that hold a start of `tokens`, and its length. This counts as no use."""
        nodes, node, length = [], self._root, 0
        while length < len(tokens) and (child := node.children.get((salt, int(tokens[length])))):
            common = common_prefix(child.tokens, tokens[length:])
            nodes.append(node := child)
            length += common
            if common < len(child.tokens):
                break
        return nodes, length

    def match(self, salt: str, tokens: Tokens) -> tuple[list[Node], int]:
        """Return what a request can start from."""
        nodes, length = self._exact_path(salt, tokens)
        while self._hybrid and nodes and not nodes[-1].has_state:
            length -= len(nodes.pop().tokens)
        self._use(nodes)
        return nodes, length

    def insert(self, salt: str, tokens: Tokens) -> None:
        nodes, length = self._exact_path(salt, tokens)
        if length < len(tokens):
            parent = nodes[-1] if nodes else self._root
            nodes.append(Node(tokens[length:].copy(), parent, (salt, int(tokens[length]))))
            parent.children[nodes[-1].key] = nodes[-1]
            self.size, self._nodes = self.size + len(tokens) - length, self._nodes + 1
        if nodes:
            nodes[-1].has_state = True
        self._use(nodes)

    def oldest_leaves(self, locked: set[Node]) -> Generator[Node, None, None]:
        """Call `evict` on each, or stop."""
        skipped = []
        try:
            while self._leaves:
                used_at, _, node = self._leaves[0]
                if not self._is_current(used_at, node):
                    heapq.heappop(self._leaves)
                elif node in locked:
                    skipped.append(heapq.heappop(self._leaves))
                else:
                    yield node
        finally:
            for entry in skipped:
                heapq.heappush(self._leaves, entry)

    def evict(self, leaf: Node) -> None:
        parent, leaf.parent = leaf.parent, None
        assert parent is not None
        del parent.children[leaf.key]
        self.size, self._nodes = self.size - len(leaf.tokens), self._nodes - 1
        self._push(parent)

    def _exact_path(self, salt: str, tokens: Tokens) -> tuple[list[Node], int]:
        """Return the path, after its last node has been split where `tokens` leave it."""
        nodes, length = self.path(salt, tokens)
        if surplus := sum(len(node.tokens) for node in nodes) - length:
            tail = nodes[-1]
            assert tail.parent is not None
            head = nodes[-1] = Node(tail.tokens[:-surplus].copy(), tail.parent, tail.key)
            tail.parent.children[head.key], head.used_at = head, tail.used_at
            tail.tokens, tail.parent = tail.tokens[-surplus:].copy(), head
            tail.key = salt, int(tail.tokens[0])
            head.children[tail.key] = tail
            self._nodes += 1
        return nodes, length

    def _use(self, nodes: list[Node]) -> None:
        now = self._clock.tick()
        for node in nodes:
            node.used_at = now
        if nodes:
            self._push(nodes[-1])

    def _push(self, node: Node) -> None:
        if self._is_current(node.used_at, node):
            self._pushed += 1
            heapq.heappush(self._leaves, (node.used_at, self._pushed, node))
        if len(self._leaves) > 2 * self._nodes + 64:
            self._leaves[:] = [
                entry for entry in self._leaves if self._is_current(entry[0], entry[2])
            ]
            heapq.heapify(self._leaves)

    @staticmethod
    def _is_current(used_at: int, node: Node) -> bool:
        return node.parent is not None and not node.children and node.used_at == used_at
