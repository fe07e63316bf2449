"""Validate what an operator sets per server, and what a client sets per request."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from scr.context_edits import OFF, policy

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_SPANS = 64
MAX_REPAIR_TOKENS = 1 << 20
MAX_SESSION_ID_CHARS = 256

Reuse = Literal["safe", "all"]


class InvalidInputError(ValueError):
    """A flag or request field is wrong. The message names it and is safe to show or log."""


def _policy_text(value: object) -> str:
    """Return a policy as its flag has it. A request may write the JSON as JSON, or say `false`."""
    text = OFF if value is False else value if isinstance(value, str) else json.dumps(value)
    policy(text, 0)
    return text


PolicyText = Annotated[str, BeforeValidator(_policy_text)]


def flag_name(setting: str) -> str:
    return "--scr-" + setting.replace("_", "-")


def env_name(setting: str) -> str:
    return "SCR_" + setting.upper()


class Settings(BaseSettings):
    """These are the `--scr-...` flags. Any that is not given is read from its `SCR_` variable."""

    model_config = SettingsConfigDict(env_prefix="SCR_", frozen=True, allow_inf_nan=False)

    reuse: Reuse = Field(
        default="safe", description="safe: reuse only after edits that make room; all: after any"
    )
    max_spans: int = Field(
        default=MAX_SPANS,
        ge=0,
        le=MAX_SPANS,
        description="most spans moved per request, longest first",
    )
    min_span_tokens: int = Field(
        default=16, ge=1, description="shortest run worth reusing, after trimming"
    )
    repair_tokens: int = Field(
        default=48,
        ge=0,
        le=MAX_REPAIR_TOKENS,
        description="tokens recomputed at the start of each span that follows a change; "
        "unless it is set, small and many changes get fewer, as do results cleared on each turn",
    )
    mention_tokens: int = Field(
        default=96,
        ge=0,
        le=MAX_REPAIR_TOKENS,
        description="most tokens recomputed where later text mentions what an edit changed; "
        "unless it is set, none where results are cleared on each turn",
    )
    tail_tokens: int = Field(
        default=16,
        ge=1,
        description="the prompt's last tokens, never taken from a span that follows a change",
    )
    span_end_tokens: int = Field(
        default=0,
        ge=0,
        le=MAX_REPAIR_TOKENS,
        description="tokens recomputed at the end of each span that follows a change",
    )
    max_staleness: int = Field(
        default=32, ge=1, le=60_000, description="most edits that an entry outlives"
    )
    anchor_gib: float = Field(
        default=4,
        ge=0,
        le=1024,
        description="host memory of each rank for keys that move often, so that they round no "
        "further; unless it is set, only an fp8 cache gets any",
    )
    hybrid_prefix: Literal["recompute", "reuse"] = Field(
        default="recompute",
        description="recompute or reuse a hybrid's unchanged prefix where no checkpoint covers it",
    )
    refresh: Literal["off", "idle"] = Field(
        default="off", description="idle: recompute approximate entries while no request waits"
    )
    refresh_chunk_tokens: int = Field(
        default=256,
        ge=1,
        le=8192,
        description="tokens in a chunk of a refresh or an audit",
    )
    prefill_graphs: Literal["on", "off"] = Field(
        default="on", description="off: a batch with spans never replays a prefill CUDA graph"
    )
    context_edits: PolicyText = Field(
        default=OFF,
        description="auto, or Anthropic's context edits as JSON: for requests that have none",
    )
    shadow: float = Field(
        default=0, ge=0, le=1, description="share of sessions served as stock, with savings noted"
    )
    audit: float = Field(
        default=0, ge=0, le=1, description="share of requests compared with an exact prefill"
    )
    infer_sessions: bool = Field(
        default=False, description="find sessions of requests without an id, by earlier replies"
    )
    session_ttl: float = Field(
        default=3600, gt=0, description="seconds after which an unused session is dropped"
    )
    max_sessions: int = Field(
        default=16384, ge=1, description="most sessions kept; those of a single request go first"
    )
    max_record_tokens: int = Field(
        default=1 << 24,
        ge=1,
        description="most tokens that sessions remember, at up to 20 bytes each",
    )
    pool_fraction: float = Field(
        default=1, ge=0, le=1, description="largest share of the KV pool that idle sessions hold"
    )
    session_header: str = Field(
        default="X-Session-Id",
        pattern=r"^[A-Za-z0-9_-]+(,[A-Za-z0-9_-]+)*$",
        description="a request header that names the session; of several, the first present counts",
    )
    known_ids: Literal["on", "off"] = Field(
        default="on", description="off: ignore the ids that agents and chat apps send unasked"
    )
    log_requests: bool = Field(
        default=False, description="log one line of counts per request, with no prompt text"
    )

    @property
    def sizes_repair(self) -> bool:
        return "repair_tokens" not in self.model_fields_set

    @property
    def sizes_mentions(self) -> bool:
        return "mention_tokens" not in self.model_fields_set

    def anchor_bytes(self, dtype: str) -> int:
        wanted = dtype.startswith("float8") or "anchor_gib" in self.model_fields_set
        return int(self.anchor_gib * 2**30) if wanted else 0

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Return the settings, or raise an error that names the flag whose value is wrong."""
        try:
            return cls(**flags)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            raise InvalidInputError(
                f"{flag_name(name)} ({env_name(name)}) is {first['input']!r}: {_problem(first)}"
            ) from None


# The rule of "Context Language Models": after any edit six spans, less the last 16 tokens of each.
PAPER = {
    "reuse": "all",
    "max_spans": 6,
    "repair_tokens": 0,
    "mention_tokens": 0,
    "span_end_tokens": 16,
    "tail_tokens": 1,
}


class Options(BaseModel):
    """This is the `scr` field of a request body. `None` leaves the server's setting in force."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    exact: bool = False
    reuse: Reuse | None = None
    context_edits: PolicyText | None = None
    max_spans: int | None = Field(default=None, ge=0, le=MAX_SPANS)
    repair_tokens: int | None = Field(default=None, ge=0, le=MAX_REPAIR_TOKENS)
    mention_tokens: int | None = Field(default=None, ge=0, le=MAX_REPAIR_TOKENS)
    span_end_tokens: int | None = Field(default=None, ge=0, le=MAX_REPAIR_TOKENS)
    tail_tokens: int | None = Field(default=None, ge=1, le=MAX_REPAIR_TOKENS)

    @classmethod
    def parse(cls, value: object) -> Self:
        if value is None:
            return cls()
        if not isinstance(value, dict):
            raise InvalidInputError("scr: must be a JSON object")
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            first = error.errors()[0]
            key = ascii(str(first["loc"][0])[:64])[1:-1]
            problem = _problem(first)
            if first["type"] == "extra_forbidden":
                problem = f"unknown key; the keys are {', '.join(cls.model_fields)}"
            raise InvalidInputError(f"scr.{key}: {problem}") from None

    def override(self, settings: Settings) -> Settings:
        changes = self.model_dump(exclude={"exact"}, exclude_none=True)
        return settings.model_copy(update=changes) if changes else settings


def _problem(error: Mapping[str, Any]) -> str:
    return str(error["msg"]).removeprefix("Value error, ")


def check_session_id(value: object, field: str = "session_id") -> str | None:
    """Return `value` if it is a session id or `None`. The error never repeats the value."""
    if value is None or (isinstance(value, str) and 0 < len(value) <= MAX_SESSION_ID_CHARS):
        return value
    raise InvalidInputError(f"{field}: must be a string of 1 to {MAX_SESSION_ID_CHARS} characters")
