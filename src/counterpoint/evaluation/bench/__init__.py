"""`counterpoint bench`: times Counterpoint beside its peers, such as transformers' `generate`."""
