"""Users' documents: the `Document` type, reading them from files, and picking passages from them."""
