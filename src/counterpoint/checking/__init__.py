"""Says how far the documents support each sentence of an answer, and whether they answer a question."""
