"""Turns a request into a plan: the method, and each branch's weights and prompt."""
