"""List what is refused where a model is spread over several servers, or over a pipeline."""

from collections.abc import Iterator, Mapping
from typing import Any

from scr.config import Settings
from scr_sglang.releases import VERSION, release
from scr_sglang.support.refusal import Cause

_SHARED = (
    "disaggregation_decode_enable_radix_cache",
    "disaggregation_decode_enable_offload_kvcache",
)
_DROP = "drop the flag"


def role_of(flags: Mapping[str, Any]) -> str | None:
    """Return `prefill` or `decode` for a server that does only that."""
    mode = flags.get("disaggregation_mode")
    return None if mode == "null" else mode


def causes(flags: Mapping[str, Any]) -> Iterator[Cause]:
    settings, role, piped = Settings.load(), role_of(flags), flags.get("pp_size", 1) > 1
    own_passes = {"--scr-refresh": settings.refresh != "off", "--scr-audit": settings.audit}
    if role and not release.hands_over_reports:
        yield Cause(f"--disaggregation-mode on SGLang {VERSION}", "install SGLang 1.0.1")
    if role:
        # Sessions are inferred from replies, which the prefill server never sees.
        apart = {"--scr-infer-sessions": settings.infer_sessions, "--pp-size": piped}
        yield from _beside("--disaggregation-mode", own_passes | apart)
    for name in _SHARED if role == "decode" else ():
        if flags.get(name):
            yield Cause(f"--{name.replace('_', '-')}, which would share approximate entries", _DROP)
    if piped:
        others = {
            "--enable-hierarchical-cache": flags.get("enable_hierarchical_cache"),
            "--speculative-algorithm": flags.get("speculative_algorithm"),
        }
        yield from _beside("--pp-size", own_passes | others)


def _beside(deployment: str, flags: Mapping[str, object]) -> list[Cause]:
    return [Cause(f"{flag} with {deployment}", _DROP) for flag, on in flags.items() if on]
