"""Real servers for the tests, each with SGLang's strict memory checks on."""

import json
import os
import re
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import pytest

from scrbench import pair, screens, tiny
from scrbench import server as servers
from scrbench.client import Client, Reply, request_body
from scrbench.edits import Editor
from scrbench.oracle import TOLERANCES, Oracle, SessionOracle

ROOT = Path(__file__).parents[2]
# For tests that count tokens: random ones recur by chance, and would be taken for mentions.
FIXED_REPAIR = ["--scr-repair-tokens", 48, "--scr-mention-tokens", 0]
RETRACT_OFTEN = {"SGLANG_TEST_RETRACT": "1"}


def wait_for(condition, pause=0.02):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


@cache
def forker(interpret):
    """Starts servers from one process, which ends when this one closes its input."""
    process = subprocess.Popen(
        [sys.executable, "-m", "support.fast_start"],
        env={**os.environ, "TRITON_INTERPRET": str(int(interpret)), "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def spawn(flags, env, log):
        print(json.dumps([flags, env, str(log)]), file=process.stdin, flush=True)
        return int(process.stdout.readline())

    return spawn


class Lab:
    """Builds checkpoints and starts servers, on the CPU or with `--gpu-backend` on a GPU."""

    def __init__(self, folder, gpu_backend):
        self.folder, self.gpu_backend = folder, gpu_backend
        self.tolerance = TOLERANCES["float16" if gpu_backend else "float32"]
        paths = [ROOT / "tests", ROOT / "benchmarks", os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        self.model = cache(self._model)
        self.oracle = cache(Oracle)

    def _model(self, family="llama", seed=0, layers=None, **changes):
        name = "-".join(map(str, (family, seed, layers, *changes.values())))
        changes |= tiny.deep(family, layers) if layers else {}
        return tiny.build(family, self.folder / name, seed, **changes)

    def counting_model(self, family="llama"):
        """The cheapest of a family, for tests that only count tokens."""
        head_dim = 64 if self.gpu_backend else 32
        return self.model(
            family, 0, 2, num_attention_heads=1, num_key_value_heads=1, head_dim=head_dim
        )

    def call(self, function, *args, env=None, interpret=False):
        """Return what `module:function` does in a process of its own that has imported SGLang."""
        (log := self.folder / uuid.uuid4().hex).touch()
        pid = forker(interpret)(args, {**(env or {}), "TEST_CALL": function}, log)
        psutil.wait_procs([psutil.Process(pid)], timeout=600)
        result = Path(f"{log}.json")
        assert result.exists(), log.read_text()[-3000:]
        return json.loads(result.read_text())

    @contextmanager
    def serve(
        self,
        *flags,
        model=None,
        env=None,
        fork=True,
        interpret=False,
        card=None,
        reuse="all",
        faults=(),
    ):
        """`interpret` lets Triton kernels run on the CPU. `card` launches as on that card.

        Most tests edit random tokens, which the default takes for corrections. `reuse=None`
        leaves the default. In the CPU mode, the self-check first runs under each of the `faults`.
        """
        model = model or self.model()
        env = {
            **servers.STRICT_MEMORY_CHECKS,
            **({"SCR_REUSE": reuse} if reuse else {}),
            **(env or {}),
            "TEST_FAULTS": " ".join(faults),
        }
        base = ["--model-path", model, "--max-total-tokens", 16384, "--max-running-requests", 32]
        if card:
            env["TEST_CARD"], interpret = str(card), True
        if (card or "TEST_PATCH" in env) and (self.gpu_backend or not fork):
            pytest.skip("only a server forked in the CPU mode takes a card or a TEST_PATCH")
        if self.gpu_backend:
            base += ["--attention-backend", self.gpu_backend, "--dtype", "float16"]
            base += ["--mem-fraction-static", 0.2]
            env |= {} if "--dtype" in flags else servers.state_dtype("float16")
        else:
            base += ["--device", "cpu"]
        spawn = None if self.gpu_backend or not fork else forker(interpret)
        with servers.running([*base, *flags], env, spawn, timeout=600) as server:
            try:
                yield Running(self, model, server, Client(server.url))
                # A leak that SGLang finds once it is idle stops the server.
                assert Client(server.url).http.get("/health_generate").status_code in (200, 401)
            except BaseException:
                print(server.output()[-9000:])
                raise

    @contextmanager
    def serve_apart(self, *flags, prefill=(), env=None, **more):
        """A prefill server, whose client also talks to the decode server beside it."""
        both, more["env"] = pair.Pair(), pair.ENV | (env or {})
        with (
            self.serve(*flags, *both.flags("prefill"), *prefill, **more) as running,
            self.serve(*flags, *both.flags("decode"), **more) as running.decode,
        ):
            running.client = both.client(running.server.url, running.decode.server.url)
            running.bootstrap_port = both.bootstrap_port
            yield running


@dataclass
class Running:
    lab: Lab
    model: Path
    server: servers.Server
    client: Client

    @property
    def oracle(self):
        return self.lab.oracle(self.model)

    def session(self, **fields):
        return Conversation(self, {"session_id": uuid.uuid4().hex, **fields})

    def finding(self, fault):
        """Return what the self-check logged and raised, or returned, under this fault."""
        return self.server.output().split(f"<{fault}>")[1]

    def assert_findings(self, patterns):
        """Each fault's finding must match its pattern."""
        for fault, pattern in patterns.items():
            assert re.search(pattern, finding := self.finding(fault)), f"{fault}: {finding}"

    def assert_exact(self, prompt, **fields):
        reply = self.client.generate(prompt, **fields)
        assert not reply.report.spans
        assert self.oracle.exact_error(prompt, reply) < self.lab.tolerance
        return reply

    def run_chain(self, turns, seed=0, size=700, new_tokens=4):
        """A session of random edits, each checked. Returns the reports."""
        editor, session = Editor(seed), self.session()
        session.send(editor.text(size), new_tokens)
        reports = [
            session.send(editor.edit(session.tokens, size), new_tokens) for _ in range(turns)
        ]
        assert sum(bool(report.spans) for report in reports) >= turns // 2, reports
        return reports

    def run_chains(self, sessions, turns, size, new_tokens=4, name=None):
        """Several such sessions at once, which need not reuse. Returns the edits' replies."""

        def talk(seed, session):
            editor, replies = Editor(seed), []
            session.send(editor.text(size))
            for _ in range(turns):
                session.send(editor.edit(session.tokens, size), new_tokens)
                replies.append(session.reply)
            return replies

        name = name or uuid.uuid4().hex
        # Threads cannot load a model at once.
        started = [self.session(session_id=f"{name} {index}") for index in range(sessions)]
        with ThreadPoolExecutor(sessions) as pool:
            return [reply for own in pool.map(talk, range(sessions), started) for reply in own]

    def run_chains_until(self, wanted, *sizes, count=1, **more):
        """Timing decides who is evicted or retracted, so go on until enough replies are wanted."""
        for _ in range(4):
            count -= sum(bool(wanted(reply)) for reply in self.run_chains(*sizes, **more))
            if count <= 0:
                return
        pytest.fail(f"four rounds of chains left {count} of the wanted replies missing")


def evicted(reply):
    return reply.report.reason == "evicted"


def retracted_with_spans(reply, times=1):
    return reply.meta["num_retractions"] >= times and reply.report.spans


class Conversation:
    """A session whose every answer is held against the oracle."""

    def __init__(self, running, fields):
        self.running, self.fields = running, fields
        self.id = fields["session_id"]
        self.oracle = SessionOracle(running.oracle, running.lab.tolerance)

    def send(self, prompt, new_tokens=4, **fields):
        reply = self.running.client.generate(prompt, new_tokens, **{**self.fields, **fields})
        return self.check(prompt, reply)

    def send_together(self, prompts, **fields):
        """One request with several prompts, which the scheduler receives at once."""
        body = request_body([], 4, return_logprob=True, top_logprobs_num=5)
        each = [screens.request_fields(prompt) for prompt in prompts]
        body |= {name: [own.get(name) for own in each] for name in each[0]}
        outputs = self.running.client.post("/generate", **body, **self.fields, **fields).json()
        replies = [Reply(output["output_ids"], output["meta_info"]) for output in outputs]
        return [self.check(*pair) for pair in zip(prompts, replies, strict=True)]

    def check(self, prompt, reply, one_of_many=False):
        report = reply.report
        assert report.prompt_tokens == reply.meta["prompt_tokens"] == len(prompt)
        assert reply.meta["cached_tokens"] == report.prefix_tokens + report.reused_tokens
        assert report.computed_tokens > 0
        assert (report.reason is None) == bool(report.spans)
        error = self.oracle.error(prompt, reply, one_of_many)
        assert error < self.oracle.tolerance, f"differs from the oracle by {error}: {report}"
        self.prompt, self.reply, self.tokens = list(prompt), reply, [*prompt, *reply.tokens]
        return report
