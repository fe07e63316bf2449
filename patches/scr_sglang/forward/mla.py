"""In latent attention (DeepSeek's MLA), an entry is a latent followed by a rotary key."""

from collections.abc import Callable
from typing import Any

from scr_sglang.forward.run import current


def read_the_pool(original: Callable[..., Any], attention: Any, forward_batch: Any) -> Any:
    """Of SGLang's ways to prefill, only the absorbed one attends to nothing but the pool."""
    method = original(attention, forward_batch)
    return method if current.get() is None else type(method).MLA
