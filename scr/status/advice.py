"""Say what an operator can do about each reason. docs/operations.md has more on them."""

from scr.audit.queue import Skip
from scr.report import Reason

FOR_REQUESTS = {
    Reason.NO_SESSION: "Send a session id, or add --scr-infer-sessions.",
    Reason.FIRST_TURN: "If many, check routing and --scr-session-ttl.",
    Reason.PREFIX_COVERS: "Nothing: they only append.",
    Reason.NO_SURVIVING_SPAN: "Nothing: no old text was long enough.",
    Reason.NO_GAIN: "Nothing: their spans would have been slower.",
    Reason.CORRECTION: "See what clients rewrite, by scr replay --html.",
    Reason.EXACT: "Nothing: the clients asked for it.",
    Reason.EVICTED: "Enlarge the KV pool, or turn on HiCache.",
    Reason.ALLOCATION_FAILED: "Enlarge the KV pool.",
    Reason.UNSUPPORTED_REQUEST: "Nothing: they have video or the like.",
    Reason.MOVE_LIMIT: "Raise --scr-anchor-gib.",
    Reason.MAX_STALENESS: "Raise --scr-max-staleness.",
    Reason.MAX_SPANS: "Raise --scr-max-spans above 0.",
    Reason.ABORTED: "Nothing: they ended before their prefill did.",
}
FOR_AUDITS = {
    Skip.QUEUE_FULL: "found the queue full; the server is too busy for this share",
    Skip.NO_ROOM: "found no room; enlarge the KV pool by one context",
    Skip.UNSUPPORTED: "had images, an adapter or the like",
}
