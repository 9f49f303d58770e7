"""Runs a file of requests through the engine, resumably."""
