"""The algorithms that the engine runs: generation, beams, search, scoring and citing."""
