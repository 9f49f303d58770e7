"""Paired decoding on stock vLLM.

The client sends one request that carries a `PairSpec`. The scheduler gives it a hidden twin for the second
branch, and the worker draws one token for both. Each token comes back with a `TokenReport`.
"""
