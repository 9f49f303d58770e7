"""The runners for models that transformers loads."""
