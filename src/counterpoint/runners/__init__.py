"""What runs a model for the engine. `base.py` has the interface."""
