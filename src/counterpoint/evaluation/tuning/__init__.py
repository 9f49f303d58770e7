"""`tune`: finds the best method and settings for a labelled file."""
