"""`--scr-audit` holds a share of the replies against an exact prefill of their prompts.

`watching` notes the distributions that a reply is drawn from. `checking` then computes the same
tokens again, a chunk at a time, between SGLang's own batches.
"""
