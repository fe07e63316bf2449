"""An agent's session file holds each message once, linked to the one before it."""

from dataclasses import dataclass, field

from scr.replay.entry import Json

NO_PREAMBLE = "a session file lacks the agent's tool list and all or part of its system prompt"


@dataclass(slots=True)
class Link:
    parent: "Link | None"
    messages: list[Json] = field(default_factory=list)
    name: str | int | None = None

    def chain(self) -> list["Link"]:
        """Return the messages from the conversation's start to this one."""
        links, link = [], self
        while link.parent is not None:
            links.append(link)
            link = link.parent
        return [link, *reversed(links)]


def history(link: Link | None) -> list[Json]:
    return [message for each in (link.chain() if link else ()) for message in each.messages]
