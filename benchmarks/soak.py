"""Send a seeded storm of edits and faults to the real server, with strict memory checks on.

Every conversation shares a system prompt and a document with all others, and every answer is
held against a Transformers oracle that knows only its own conversation. So an entry from
another session, or a slot with the wrong token, shows as a wrong answer.
Flags after `--` go to the server.
"""

import argparse
import itertools
import os
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from scrbench import drafts, pair, server, tiny
from scrbench.client import Client, Reply, request_body
from scrbench.edits import Editor
from scrbench.oracle import Oracle, SessionOracle

SIZE, TOLERANCE = 320, 1e-3
FLAGS = [
    *("--device", "cpu", "--enable-metrics", "--page-size", 4),
    *("--chunked-prefill-size", 256, "--enable-mixed-chunk", "--max-running-requests", 8),
    *("--scr-max-sessions", 14, "--scr-session-ttl", 20, "--admin-api-key", "soak"),
]
EVENTS = {"edit": 70, "retry": 4, "samples": 4, "parallel": 4, "side": 4, "exact": 2}
EVENTS |= {
    "fork": 5,
    "rewind": 5,
    "anonymous": 3,
    "salted": 2,
    "abort": 3,
    "disconnect": 2,
    "close": 2,
}


class Storm:
    def __init__(self, client: Client, oracle: Oracle, apart: bool) -> None:
        self.client, self.oracle = client, oracle
        self.events = EVENTS | ({"samples": 0, "abort": 9} if apart else {})  # SGLang has no `n`.
        self.counts: Counter[str] = Counter()
        self.worst = 0.0
        self.lock = threading.Lock()

    def count(self, *names: str) -> None:
        with self.lock:
            self.counts.update(names)


class Conversation:
    def __init__(self, storm: Storm, name: str) -> None:
        self._storm, self._name, self._editor = storm, name, Editor(name)
        shared = Editor("shared").text(200)
        self._prompt = self._tokens = shared[:60] + self._editor.text(40) + shared[60:]
        self._oracle = SessionOracle(storm.oracle, TOLERANCE, memory=200)
        self._past: deque[list[int]] = deque([self._tokens], maxlen=6)
        self._trail: deque[str] = deque(maxlen=5)

    def step(self) -> None:
        editor, client, name = self._editor, self._storm.client, self._name
        events = self._storm.events
        (event,) = editor.random.choices(list(events), list(events.values()))
        self._storm.count(event)
        self._event = event
        prompt = self._prompt if event == "retry" else editor.edit(self._tokens, SIZE)
        if event in ("fork", "rewind"):
            prompt = editor.random.choice(self._past) + editor.text(editor.random.randrange(1, 60))
        count = editor.random.choice([1, 2, 3, 8])
        if event in ("anonymous", "salted"):
            fields = {"session_id": name, "cache_salt": str(prompt)} if event == "salted" else {}
            stranger = SessionOracle(self._storm.oracle, TOLERANCE)
            self._check(prompt, client.generate(prompt, count, **fields), stranger)
        elif event == "side":
            self._send(prompt[:30] + editor.text(30), count)
        elif event == "fork":
            self._send(prompt, count)
        elif event == "samples":
            sampled = {"session_id": name, "sampling_params": {"temperature": 1.0}}
            for reply in client.samples(prompt, count, 3, **sampled):
                self._check(prompt, reply, self._oracle)
        elif event == "parallel":
            self._together([prompt, editor.edit(self._tokens, SIZE)], count)
        elif event in ("abort", "disconnect"):
            self._give_up(prompt, event)
        elif event == "close":
            self._close()
        else:
            reply = self._send(prompt, count, scr={"exact": event == "exact"})
            self._prompt, self._tokens = prompt, prompt + reply.tokens
            self._past.append(self._tokens)

    def _send(self, prompt: list[int], count: int, **fields: Any) -> Reply:
        # SGLang mixes prefill with decode only where nobody asks for logprobs.
        fields["return_logprob"] = self._editor.random.random() < 0.8
        reply = self._storm.client.generate(prompt, count, session_id=self._name, **fields)
        self._check(prompt, reply, self._oracle)
        return reply

    def _together(self, prompts: list[list[int]], count: int) -> None:
        body = request_body([], count, session_id=self._name, return_logprob=True)
        body |= {"input_ids": prompts, "top_logprobs_num": 5}
        outputs = self._storm.client.post("/generate", **body).json()
        for prompt, output in zip(prompts, outputs, strict=True):
            self._check(prompt, Reply(output["output_ids"], output["meta_info"]), self._oracle)

    def _give_up(self, prompt: list[int], how: str) -> None:
        client, rid = self._storm.client, f"{self._name} {self._editor.text(2)}"
        body = request_body(prompt, 300, session_id=self._name, stream=True, rid=rid)
        with client.http.stream("POST", "/generate", json=body) as response:
            if how == "abort":
                time.sleep(self._editor.random.random() / 10)
                client.post("/abort_request", rid=rid)
                response.read()
            else:
                next(response.iter_lines())
        self._storm.count("requests")
        # The oracle has not seen what that request left, so the session starts afresh.
        self._send(prompt, 1, scr={"exact": True})

    def _close(self) -> None:
        self._storm.client.post("/close_session", session_id=self._name)

    def _check(self, prompt: list[int], reply: Reply, oracle: SessionOracle) -> None:
        storm, error = self._storm, oracle.error(prompt, reply, self._event == "samples")
        told = {name: reply.meta[name] for name in ("completion_tokens", "num_retractions", "scr")}
        self._trail.append(f"{self._event}, logprobs {'output_top_logprobs' in reply.meta}: {told}")
        if error > TOLERANCE:
            trail = "\n".join(self._trail)
            raise AssertionError(f"{self._name} is off by {error:.3g}. Its last replies:\n{trail}")
        storm.worst = max(storm.worst, error)
        retracted = ["retracted"] if reply.meta["num_retractions"] else []
        storm.count("requests", f"ended {reply.report.reason or 'with spans'}", *retracted)


def soak(args: argparse.Namespace, model: Path, started: server.Server, client: Client) -> None:
    storm, memory = Storm(client, Oracle(model), args.apart), []
    conversations = [
        Conversation(storm, f"{args.seed} {number}") for number in range(2 * args.clients)
    ]

    def talk(own: list[Conversation], until: int) -> None:
        while storm.counts["requests"] < until and not failed.is_set():
            # In bursts, so that a session is sometimes at hand and sometimes evicted.
            for conversation in [own[0]] * 8 + [own[1]] * 8:
                try:
                    conversation.step()
                except BaseException:
                    failed.set()
                    raise

    failed = threading.Event()
    with ThreadPoolExecutor(args.clients) as pool:
        for tenth in range(1, 11):
            pairs = [conversations[index :: args.clients] for index in range(args.clients)]
            list(pool.map(talk, pairs, itertools.repeat(args.requests * tenth // 10)))
            memory.append(started.memory() / 2**20)
            print(f"{storm.counts['requests']} requests, {memory[-1]:.0f} MiB", flush=True)
            if tenth in (2, 7):
                client.flush()
            # SGLang would load the target's file into a separate draft too.
            if tenth == 3 and args.speculate in (None, "NEXTN", "NGRAM"):
                client.post("/update_weights_from_disk", model_path=str(model), flush_cache=False)

    # It fits only if nothing has leaked.
    # With a window pool, stock SGLang never admits a prompt within two pages of the pool's size.
    client.generate(Editor("last").text(args.pool - 4 - 3 * client.info()["page_size"]), 1)
    client.flush()  # Once idle, SGLang checks every slot, and stops if one is missing.
    if any(client.usage().values()):
        raise AssertionError(f"sessions still hold {client.usage()}")
    storm.counts["moved in place"] = int(client.metrics()["in_place_requests_total"])
    if args.apart:
        from scrbench.slow_link import ABORTED

        storm.counts["aborted in transfer"] = started.output().count(ABORTED)
        if not storm.counts["aborted in transfer"]:
            raise AssertionError("no abort came during a transfer")
    growth = memory[-1] / memory[4] - 1
    print(", ".join(f"{name}: {count}" for name, count in sorted(storm.counts.items())))
    print(f"Largest logprob error {storm.worst:.1e}; memory {growth:+.1%} over the second half.")
    if storm.counts["ended with spans"] < args.requests // 4:
        raise AssertionError("too few requests reused a span for this to prove much")
    if growth > 0.03:
        raise AssertionError("the server's memory keeps growing")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--family", choices=tiny.FAMILIES, default="llama", help="of the model")
    parser.add_argument("--speculate", choices=drafts.ALGORITHMS, help="with a tiny draft")
    text = f"KV slots (default %(default)s), for prompts of about {SIZE} tokens"
    parser.add_argument("--pool", type=int, default=4608, help=text)
    parser.add_argument("--clients", type=int, default=8, help="each has two conversations")
    parser.add_argument("--apart", action="store_true", help="prefill and decode on two servers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    env = {**server.STRICT_MEMORY_CHECKS, "OMP_NUM_THREADS": "1"}
    env |= {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "25"}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = tiny.build(args.family, Path(folder, "model"), args.seed)
        flags = [*FLAGS, "--max-total-tokens", args.pool, *args.server_flags]
        if args.speculate:
            model, more = drafts.build(args.speculate, model, Path(folder))
            flags = [*more, *flags]
        flags = ["--model-path", model, "--scr-reuse", "all", *flags]
        if args.apart:
            both, env = pair.Pair(), env | pair.ENV
            spawn = server.command(sys.executable, "-m", "scrbench.slow_link")
            env["PYTHONPATH"] = os.pathsep.join(sys.path)
            # A decode server admits a prompt only with 512 slots to spare.
            decode = [*both.flags("decode"), "--max-total-tokens", args.pool + 1024]
            all_flags = [*flags, *both.flags("prefill")], [*flags, *decode]
            started = [stack.enter_context(server.running(own, env, spawn)) for own in all_flags]
            client = both.client(started[0].url, started[1].url, "soak")
        else:
            started = [stack.enter_context(server.running(flags, env))]
            client = Client(started[0].url, "soak")
        try:
            soak(args, model, started[0], client)
        except BaseException:
            print(*(each.output()[-4000:] for each in started), sep="\n", file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
