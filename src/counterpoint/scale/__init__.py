"""vLLM as a backend, and Ray for batch runs."""
