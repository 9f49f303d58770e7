"""Reads the files that users keep their requests in, and writes output that can be resumed."""
