"""This is a small client for SGLang's `/generate`."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx
import orjson
from prometheus_client.parser import text_string_to_metric_families

from scr.flops import FlopModel
from scr.report import Report
from scrbench import screens

_LABELS = ("kind", "reason", "state", "arm", "le")


class RequestError(RuntimeError):
    pass


@dataclass(frozen=True, slots=True)
class Reply:
    tokens: list[int]
    meta: dict[str, Any]
    first_token_seconds: float = 0
    seconds: float = 0

    @property
    def report(self) -> Report:
        """Return the server's report, or only its prefix hit if it has no plugin."""
        if "scr" in self.meta:
            return Report.from_json(self.meta["scr"])
        return Report(self.meta["prompt_tokens"], self.meta["cached_tokens"], (), None)


class Client:
    def __init__(
        self, url: str, api_key: str | None = None, transport: httpx.BaseTransport | None = None
    ) -> None:
        api_key = api_key or os.environ.get("SGLANG_API_KEY")
        self.http = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(3600, connect=10),
            # SGLang closes a connection after five idle seconds.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
            trust_env=False,
            transport=transport,
        )

    def post(self, route: str, **body: Any) -> httpx.Response:
        return _checked(self.http.post(route, json=body))

    def info(self) -> Any:
        return _checked(self.http.get("/server_info")).json()

    def flop_model(self) -> FlopModel | None:
        """Return the server's FLOP model, if it has one for its model."""
        fields = self.info()["scr"]["flops"]
        return FlopModel(**fields) if fields else None

    def usage(self) -> dict[str, int]:
        """Return the sessions and their slots, summed over all replicas."""
        states = [state["scr"] for state in self.info()["internal_states"]]
        return {key: sum(state[key] for state in states) for key in states[0]}

    def metrics(self) -> dict[str, float]:
        """Return the metrics by short name, such as `sessions` or `prompt_tokens_total:reused`."""
        response = _checked(self.http.get("/metrics", follow_redirects=True))
        values: dict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families(response.text):
            for name, labels, value, *_ in family.samples:
                detail = [labels[key] for key in _LABELS if key in labels]
                values[":".join([name.removeprefix("sglang:scr_"), *detail])] += value
        return dict(values)

    def flush(self) -> None:
        self.post("/flush_cache?timeout=60")

    def generate(self, prompt: Sequence[int], new_tokens: int = 4, **fields: Any) -> Reply:
        """Return a greedy reply, by default with the five best logprobs of each token."""
        (reply,) = self.samples(prompt, new_tokens, 1, **fields)
        return reply

    def samples(self, prompt: Sequence[int], new_tokens: int, n: int, **fields: Any) -> list[Reply]:
        fields = {"return_logprob": True, "top_logprobs_num": 5, **fields}
        body = request_body(prompt, new_tokens, **fields)
        body["sampling_params"]["n"] = n
        outputs = self.post("/generate", **body).json()
        return [Reply(o["output_ids"], o["meta_info"]) for o in (outputs if n > 1 else [outputs])]

    def timed(self, prompt: Sequence[int], new_tokens: int, **fields: Any) -> Reply:
        """Return a greedy reply, streamed so that its first token can be timed."""
        content = orjson.dumps(request_body(prompt, new_tokens, stream=True, **fields))
        headers = {"Content-Type": "application/json"}
        started, first, last = time.perf_counter(), 0.0, ""
        with self.http.stream("POST", "/generate", content=content, headers=headers) as response:
            for line in _checked(response).iter_lines():
                if line.startswith("data: {"):
                    first, last = first or time.perf_counter(), line
        seconds = time.perf_counter() - started
        output = orjson.loads(last.removeprefix("data: ") or '{"error": "no output"}')
        if "error" in output:
            raise RequestError(f"/generate: {output['error']}")
        return Reply(output["output_ids"], output["meta_info"], first - started, seconds)


def request_body(prompt: Sequence[int], new_tokens: int, **fields: Any) -> dict[str, Any]:
    params = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    params |= fields.pop("sampling_params", {})
    return {**screens.request_fields(prompt), "sampling_params": params, **fields}


def _checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        response.read()
        raise RequestError(f"{response.url.path}: {response.status_code} {response.text[:500]}")
    return response
