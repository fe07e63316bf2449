"""Print the parameters of every SGLang function that the plugin hooks or overrides, and
which of SGLang's flags it guards or does not know, and SGLang's routes.
"""

import contextlib
import inspect
import json
import pkgutil
import sys

import msgspec

from scr_sglang.cpu import mode


def parameters(name):
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return "gone"
    found = inspect.signature(function).parameters.values()
    return ", ".join(str(p.replace(annotation=p.empty, default=p.empty)) for p in found)


def _routes(router):
    for route in router.routes:
        included = getattr(route, "original_router", None)
        yield from _routes(included) if included else [route]


def describe():
    mode.enter(1)
    from sglang.srt.entrypoints import http_server
    from sglang.srt.server_args import ServerArgs

    from scr_sglang import hooks, releases
    from scr_sglang.cpu import attention
    from scr_sglang.memory import cache, eviction, rows
    from scr_sglang.sglang_types import PoolKind
    from scr_sglang.support.flags import GUARDED, HARMLESS

    tables = (
        hooks.table,
        hooks.mla_table,
        lambda: hooks.pool_table(PoolKind.WINDOWS),
        hooks.draft_table,
        hooks.audit_table,
        hooks.prefill_table if releases.release.hands_over_reports else list,
    )
    names = [hook.target for table in tables for hook in table()]
    for subclass in (
        cache.ScrCache,
        rows.SessionRows,
        eviction.SharedEviction,
        attention.CpuAttention,
    ):
        base = next(c for c in subclass.__mro__ if c.__module__.startswith("sglang."))
        methods = [name for name, value in vars(subclass).items() if inspect.isfunction(value)]
        names += [f"{base.__module__}.{base.__name__}.{m}" for m in methods if hasattr(base, m)]
    signatures = {name: parameters(name) for name in names}
    flags = [field.name for field in msgspec.structs.fields(ServerArgs)]
    endpoints = {
        route.endpoint
        for route in _routes(http_server.app)
        if "POST" in (getattr(route, "methods", None) or ())
    }
    return {
        "posts": sorted(endpoint.__name__ for endpoint in endpoints),
        "version": releases.VERSION,
        "signatures": signatures,
        "guarded": sorted(GUARDED.keys() & set(flags)),
        "unclassified": sorted(set(flags) - GUARDED.keys() - HARMLESS),
    }


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        seams = describe()
    print(json.dumps(seams, indent=2))
