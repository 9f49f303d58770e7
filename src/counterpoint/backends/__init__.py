"""What stands behind an `LLM`: our own engine, or vLLM. `base.py` has the interface."""
