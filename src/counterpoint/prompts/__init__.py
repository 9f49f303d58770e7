"""Turns a request into the token ids of each branch's prompt."""
