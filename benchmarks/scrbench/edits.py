"""Make seeded token sequences, and the edits that agents make to them."""

import random
from collections.abc import Sequence


class Editor:
    def __init__(self, seed: int | str, vocabulary: int = 40_000) -> None:
        self.random = random.Random(seed)
        self._vocabulary = vocabulary

    def text(self, length: int) -> list[int]:
        """Return random ids, clear of the special tokens that vocabularies begin with."""
        return [self.random.randrange(300, self._vocabulary) for _ in range(length)]

    def edit(self, tokens: Sequence[int], size: int) -> list[int]:
        """Return a next prompt of about `size` tokens: up to three edits, then new tokens."""
        result, pick = list(tokens), self.random.randrange
        for _ in range(self.random.choice([0, 1, 1, 2, 3])):
            start = pick(len(result))
            end = start + pick(1, max(size // 5, 2))
            kinds = ["delete"] if len(result) > size else ["insert", "insert"]
            kind = self.random.choice([*kinds, "replace", "move"])
            block = result[start:end]
            if kind != "insert":
                del result[start:end]
            if kind == "move":
                target = pick(len(result) + 1)
                result[target:target] = block
            elif kind != "delete":
                result[start:start] = self.text(pick(1, max(size // 8, 2)))
        excess = len(result) - size * 5 // 4
        if excess > 0:
            start = pick(len(result) - excess)
            del result[start : start + excess]
        return result + self.text(pick(1, 24))
