"""From a method's scores to a token: penalties, grammars, draws and traces."""
