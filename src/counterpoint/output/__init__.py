"""From tokens to what the user reads: text, reasoning, stop strings and streams."""
