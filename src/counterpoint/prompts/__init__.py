"""From a request to the tokens of each branch's prompt."""
