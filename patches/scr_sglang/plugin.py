"""SGLang loads this entry point in each of its processes.

Plugins load before flags are parsed, so `register` only waits for a process to publish them.
Unless they select this backend, nothing else is touched.
"""

import os
from typing import Any

from scr.config import Settings
from scr_sglang.cpu import mode as cpu_mode

BACKEND = "scr"
# Room for a report among what a prefill server sends with a request. 256 spans take 9.5 KB.
_CAPACITY, _REPORT_BYTES = "SGLANG_DISAGG_CUSTOMIZED_INFO_MAX_BYTES", 12 << 10


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.runtime_context.publish", _activate, HookType.AFTER)
    if cpu_mode.active():
        from scr_sglang.cpu import shims

        shims.install()


def _activate(context: Any, server_args: Any, *, role: str, **_: Any) -> None:
    if cpu_mode.active() and role == "scheduler":
        from scr_sglang.cpu import shims

        shims.prepare_scheduler()
    if server_args.radix_cache_backend != BACKEND or role not in ("tokenizer", "scheduler"):
        return
    from scr_sglang import hooks, support

    Settings.load()
    support.check_launch(context)
    decodes = server_args.disaggregation_mode == "decode"
    if server_args.disaggregation_mode != "null":
        os.environ[_CAPACITY] = str(max(int(os.environ.get(_CAPACITY, 0)), _REPORT_BYTES))
    table = hooks.decode_table() if decodes and role == "scheduler" else hooks.table()
    hooks.install(hook for hook in table if hook.role == role)
    if role == "tokenizer":
        from scr_sglang.api.middleware import install_middleware

        support.warn_if_untested()
        install_middleware()
        if server_args.tokenizer_worker_num > 1:
            os.environ["SGLANG_HTTP_SERVER_APP_PATH"] = support.flags.WORKER_APP
    else:
        from sglang.srt.mem_cache import registry

        from scr_sglang.memory.cache import create_cache

        if BACKEND not in registry.registered_radix_cache_backends():
            factory = registry.default_radix_cache_factory if decodes else create_cache
            registry.register_radix_cache_backend(BACKEND, factory)
