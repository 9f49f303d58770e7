"""The default backend: weights in this process, run by our own engine."""
