"""The portable CPU mode: real SGLang with no GPU and no AMX."""
