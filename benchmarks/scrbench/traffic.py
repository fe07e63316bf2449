"""Play kinds of ordinary traffic with session ids and without, to compare SCR with stock."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain

from scrbench.client import Client
from scrbench.edits import Editor

Text = list[int]


class Play:
    """It counts the tokens computed for `sessions`, and for `others`, who never send an id."""

    def __init__(self, client: Client, seed: int, *, with_ids: bool) -> None:
        self._client, self._with_ids = client, with_ids
        self.editor = Editor(f"traffic {seed}")
        self.text, self.random = self.editor.text, self.editor.random
        self.computed: Counter[str] = Counter()

    def send(self, prompt: Text, session: str | None = "main", reply: int = 3) -> Text:
        """Send the prompt, and return it with its reply."""
        name = session if self._with_ids else None
        answer = self._client.generate(prompt, reply, session_id=name, return_logprob=False)
        self.computed["sessions" if session else "others"] += answer.report.computed_tokens
        return prompt + answer.tokens

    def edited(self, length: int) -> Text:
        """Return a conversation that has lost an early passage, and is approximate from there."""
        old = self.send(self.text(length))
        return self.send(old[:150] + old[330:] + self.text(30))

    def from_here(self) -> None:
        self.computed.clear()


def joined(parts: Iterable[Text]) -> Text:
    return list(chain.from_iterable(parts))


def side_requests(play: Play) -> None:
    """Between two turns, a request for a title quotes the chat with other markup."""
    system, ask, chat = play.text(400), play.text(90), [play.text(240) for _ in range(8)]
    role, quote = play.text(4), play.text(7)
    for turn in range(7):
        chat.append(play.text(150))
        play.send(system + joined(role + message for message in chat))
        play.send(ask + joined(quote + message for message in chat) + ask[:12])
        if not turn:
            play.from_here()


def roles(play: Play) -> None:
    """Six agents under one id read one document, each after its own instructions."""
    document = play.text(1200)
    agents = [play.text(70) + document for _ in range(6)]
    for turn in range(5):
        agents = [play.send(agent + play.text(60)) for agent in agents]
        if turn == 1:
            play.from_here()


def branches(play: Play) -> None:
    """After an edit, nine branches take turns to append."""
    own = [play.edited(1500)] * 9
    play.from_here()
    for _ in range(4):
        own = [play.send(branch + play.text(70)) for branch in own]


def stamped_subagents(play: Play) -> None:
    """Nine subagents share an id, and each request has a new timestamp."""
    system, histories = play.text(30), [play.text(1000) for _ in range(9)]
    for turn in range(3):
        for history in histories:
            history += play.text(50)
            play.send(system + play.text(6) + history)
        if not turn:
            play.from_here()


def dropped_reasoning(play: Play) -> None:
    """The chat template strips the reasoning of a whole tool loop at once."""
    system, steps = play.text(500), [play.text(330) for _ in range(16)]
    play.send(system + joined(play.text(80) + step for step in steps))
    play.from_here()
    play.send(system + joined(steps) + play.text(40))


def shuffled_tools(play: Play) -> None:
    """The tool list comes in another order each turn."""
    tools, history = [play.text(180) for _ in range(18)], play.text(600)
    for turn in range(4):
        play.random.shuffle(tools)
        history += play.text(60)
        play.send(joined(tools) + history)
        if not turn:
            play.from_here()


def bystanders(play: Play) -> None:
    """Users without ids append, while sessions come, edit once and leave."""
    users, document = [play.text(1400) for _ in range(4)], play.text(1400)
    for turn in range(7):
        users = [play.send(user + play.text(25), None) for user in users]
        for visitor in range(3):
            play.send(document, f"{turn} {visitor}")
            play.send(play.text(15) + document[40:], f"{turn} {visitor}")


def many_appenders(play: Play) -> None:
    """There are more conversations than would fit with two more states each."""
    chats = [play.text(180) for _ in range(22)]
    for turn in range(4):
        chats = [play.send(chat + play.text(45), str(n)) for n, chat in enumerate(chats)]
        if not turn:
            play.from_here()


def rewinds(play: Play) -> None:
    """After an edit and five appends, the user goes back one turn, and then three."""
    turns = [play.edited(2500)]
    for _ in range(5):
        turns.append(play.send(turns[-1] + play.text(90)))
    play.from_here()
    for back in (1, 3):
        play.send(turns[-1 - back] + play.text(90))


def forks(play: Play) -> None:
    """After an edit, helpers start from the parent's history, and then the parent goes on."""
    parent = play.edited(2500)
    play.from_here()
    helpers = [parent] * 4
    for _ in range(2):
        helpers = [play.send(helper + play.text(110)) for helper in helpers]
    play.send(parent + play.text(110))


def trailing_environment(play: Play) -> None:
    """After an edit, only the newest message ends in a description of the environment."""
    history = play.edited(2500)
    for turn in range(6):
        history = history + play.text(200)
        history += play.send(history + play.text(play.random.randrange(95, 105)), reply=12)[-12:]
        if not turn:
            play.from_here()


def stamp_and_environment(play: Play) -> None:
    """Each prompt has a new timestamp at its start, and a new environment at its end."""
    system, history = play.text(30), play.text(2000)
    for turn in range(6):
        history += play.text(60)
        play.send(system + play.text(6) + history + play.text(100))
        if turn == 1:
            play.from_here()


def mixed(play: Play, requests: int = 120, size: int = 600) -> None:
    """Five sessions and three users without ids do a little of everything."""
    system, pick = play.text(80), play.random
    names = ["a", "b", "c", "d", "e", None, None, None]
    pasts = [[system + play.text(pick.randrange(size // 2, size))] for _ in names]
    for _ in range(requests):
        (who,) = pick.choices(range(len(names)), [4, 2, 2, 1, 1, 2, 1, 1])
        name, past = names[who], pasts[who]
        (event,) = pick.choices(["append", "edit", "undo", "fork", "side"], [9, 5, 2, 2, 2])
        start = (
            past[pick.randrange(-min(len(past), 4), 0)] if event in ("undo", "fork") else past[-1]
        )
        if event == "side":
            play.send(play.text(25) + start[len(system) :] + play.text(8), name)
        elif event == "edit" or len(start) > 2 * size:
            past.append(play.send(system + play.editor.edit(start[len(system) :], size), name))
        else:
            done = play.send(start + play.text(pick.randrange(10, 80)), name)
            past.insert(len(past) - (event == "fork"), done)


Kind = Callable[[Play], None]
# The most that SCR may compute, as a share of what stock does, in a pool of 16,384 tokens.
LIMITS: dict[str, dict[Kind, float]] = {
    "dense": {
        side_requests: 1.05,
        roles: 1.05,
        branches: 1.05,
        stamped_subagents: 0.15,
        dropped_reasoning: 0.25,
        shuffled_tools: 0.32,
        bystanders: 1.05,
        mixed: 1.05,
    },
    "hybrid": {
        many_appenders: 1.05,
        rewinds: 1.05,
        forks: 1.05,
        trailing_environment: 1.05,
        stamp_and_environment: 0.25,
        mixed: 1.05,
    },
}


def compare(client: Client, kind: Kind, seed: int = 0, *, full: bool = False) -> dict[str, float]:
    """Return SCR's tokens over stock's, by whose they are. A `full` server starts with no room."""
    counts = []
    for with_ids in (True, False):
        client.flush()
        if full:
            info, filler = client.info(), Editor("filler")
            pieces = info["max_mamba_cache_size"] or 64
            for _ in range(pieces):
                client.generate(filler.text(max(info["max_total_num_tokens"] // pieces, 70)), 1)
        play = Play(client, seed, with_ids=with_ids)
        kind(play)
        counts.append(play.computed)
    return {who: counts[0][who] / counts[1][who] for who in sorted(counts[1])}
