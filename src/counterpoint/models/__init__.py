"""Loading and running models. No other package calls a model."""
