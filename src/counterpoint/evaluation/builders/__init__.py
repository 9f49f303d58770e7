"""Builds the data for AdaCAD's test from users' own questions."""
