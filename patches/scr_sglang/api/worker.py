"""Each of several tokenizer workers imports SGLang's app from here.

A worker is a new process. SGLang loads plugins there too late for middleware, or not at all.
"""

from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.srt.entrypoints.http_server import app  # noqa: E402

from scr_sglang.api.middleware import install_middleware  # noqa: E402

install_middleware()

__all__ = ["app"]
