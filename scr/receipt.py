"""A receipt tells the planner what a client sent, and what the server took out of it."""

from dataclasses import dataclass, field, replace

from scr.report import Edit


@dataclass(frozen=True, slots=True)
class Receipt:
    setup: str  # A digest of the instructions, the tools and all else that is no turn.
    prefixes: tuple[str, ...]  # Digests of the conversation up to each of its last messages.
    removed: dict[Edit, str] = field(default_factory=dict)  # In hex, a bit for each piece.

    def to_keep(self) -> "Receipt":
        """Return what a record needs of it."""
        return replace(self, prefixes=self.prefixes[-1:])

    def made_room_since(self, earlier: "Receipt") -> Edit | None:
        """Return what the server has newly removed, if the client has only appended.

        If the server has also put something back, that is new text in the middle, and so `None`.
        """
        if earlier.prefixes[-1] not in self.prefixes:
            return None
        for kind, gone in earlier.removed.items():
            if int(gone, 16) & ~int(self.removed.get(kind, "0"), 16):
                return None
        kinds = Edit.OLD_TURNS, Edit.TOOL_OUTPUT, Edit.REASONING
        return next((k for k in kinds if self.removed.get(k) != earlier.removed.get(k)), None)
