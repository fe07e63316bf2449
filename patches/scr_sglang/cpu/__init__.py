"""The portable CPU mode runs real SGLang with no GPU and no AMX."""
