"""Joining the rows of several tables, and matching a table to a view of a model."""
