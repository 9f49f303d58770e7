"""Runs GGUF models on llama.cpp. Every module here needs the `gguf` extra."""
