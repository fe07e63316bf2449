"""List the routes on which a request can have a session. On any other it has none."""

from enum import Enum, auto

from starlette.types import Scope


class Style(Enum):
    NATIVE = auto()  # The report is in `meta_info` already.
    VERTEX = auto()  # The same, with a request's fields under `parameters`.
    CHAT = auto()
    COMPLETIONS = auto()
    RESPONSES = auto()
    MESSAGES = auto()
    COUNT = auto()  # It generates nothing, but counts a prompt as `MESSAGES` would edit it.
    OLLAMA = auto()


# By the name of SGLang's function, since environment variables can move some of the paths.
ROUTES = {
    "generate_request": Style.NATIVE,
    "vertex_generate": Style.VERTEX,
    "openai_v1_chat_completions": Style.CHAT,
    "sagemaker_chat_completions": Style.CHAT,
    "sagemaker_invocations": Style.CHAT,
    "openai_v1_completions": Style.COMPLETIONS,
    "v1_responses_request": Style.RESPONSES,
    "anthropic_v1_messages": Style.MESSAGES,
    "anthropic_v1_count_tokens": Style.COUNT,
    "ollama_chat": Style.OLLAMA,
    "ollama_generate": Style.OLLAMA,
}


def style_of(scope: Scope, body: object) -> Style | None:
    """Return a routed request's style. SageMaker's one route goes by the body's keys."""
    if not isinstance(body, dict):
        return None
    style = ROUTES.get(getattr(scope.get("endpoint"), "__name__", ""))
    return Style.COMPLETIONS if style is Style.CHAT and "messages" not in body else style


def closes_a_session(scope: Scope, body: object) -> bool:
    named = isinstance(body, dict) and isinstance(body.get("session_id"), str)
    return named and getattr(scope.get("endpoint"), "__name__", "") == "close_session"
