"""From the difference between two checkpoints to the adapter that LGCD needs."""
