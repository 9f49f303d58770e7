"""Builds test data: from users' own questions, or from the public sources of the papers' sets."""
