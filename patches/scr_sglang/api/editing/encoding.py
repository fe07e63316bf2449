"""Tokenise each stretch of a conversation once, however often its prompts are measured.

A fast tokenizer encodes the text between two added tokens by itself. SGLang knows for which
tokenizers that holds, and cuts there too, to encode in parallel.
"""

import threading
from array import array
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any

from cachetools import LRUCache
from sglang.srt.entrypoints.openai import parallel_prompt_encode as stock
from sglang.srt.environ import envs

from scr_sglang.api.exchange import current

_CACHE_BYTES, _ENTRY_BYTES = 1 << 27, 400

_lock = threading.Lock()
_known: LRUCache[Hashable, tuple[bytes, int]] = LRUCache(_CACHE_BYTES, lambda entry: entry[1])


def encode(
    original: Callable[..., list[int]],
    tokenizer: Any,
    text: str,
    encode_kwargs: dict[str, Any] | None = None,
) -> list[int]:
    exchange = current.get()
    plan = _plan(tokenizer, encode_kwargs or {}) if exchange and exchange.measured else None
    if exchange is None or plan is None:
        return original(tokenizer, text, encode_kwargs)
    backend, _, *patterns, inside = plan
    ends = [end for _, end in stock._added_spans(text, *patterns)]
    stretches = [text[start:end] for start, end in pairwise([0, *ends, len(text)])]
    # Owners and salts keep their text apart, or the time taken would tell what others have sent.
    scope = ascii([exchange.owner, exchange.salts])
    with _lock:
        found = {each: _known.get((scope, each)) for each in dict.fromkeys(stretches)}
    ids = {each: entry[0] for each, entry in found.items() if entry}
    if new := {s: stock.split_prompt(s, *patterns, inside) for s in found if s not in ids}:
        chunks = [chunk for own in new.values() for chunk in own]
        encoded = iter(backend.encode_batch_fast(chunks, add_special_tokens=False))
        for each, own in new.items():
            ids[each] = b"".join(array("i", next(encoded).ids).tobytes() for _ in own)
            if (size := len(each) + len(ids[each]) + _ENTRY_BYTES) < _CACHE_BYTES // 8:
                with _lock:
                    _known[scope, each] = ids[each], size
    return array("i", b"".join(map(ids.__getitem__, stretches))).tolist()


def _plan(tokenizer: Any, options: dict[str, Any]) -> Any:
    """Return SGLang's plan for cutting text, under the conditions that SGLang sets for it."""
    allowed = envs.SGLANG_PARALLEL_PROMPT_ENCODE.get() and options.keys() <= {"add_special_tokens"}
    if not allowed or (plan := stock._plan_for(tokenizer)) is None:
        return None
    backend, specials, *_ = plan
    framed = specials and options.get("add_special_tokens", True)
    altered = backend.truncation or backend.padding or backend.encode_special_tokens
    return None if framed or altered else plan
