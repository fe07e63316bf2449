"""The routes on which a request can have a session. On any other it has none."""

from enum import Enum, auto

from starlette.types import Scope


class Style(Enum):
    NATIVE = auto()  # The report is in `meta_info` already.
    VERTEX = auto()  # The same, with a request's fields under `parameters`.
    CHAT = auto()
    COMPLETIONS = auto()
    RESPONSES = auto()
    MESSAGES = auto()
    OLLAMA = auto()


# By the name of SGLang's function, since environment variables can move some of the paths.
ROUTES = {
    "generate_request": Style.NATIVE,
    "vertex_generate": Style.VERTEX,
    "openai_v1_chat_completions": Style.CHAT,
    "sagemaker_chat_completions": Style.CHAT,
    "openai_v1_completions": Style.COMPLETIONS,
    "v1_responses_request": Style.RESPONSES,
    "anthropic_v1_messages": Style.MESSAGES,
    "ollama_chat": Style.OLLAMA,
    "ollama_generate": Style.OLLAMA,
}


def style_of(scope: Scope) -> Style | None:
    """Once the request has been routed."""
    return ROUTES.get(getattr(scope.get("endpoint"), "__name__", ""))
