"""Compares methods and models on users' own data."""
