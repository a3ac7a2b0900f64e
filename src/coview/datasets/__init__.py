"""Paired data sets for the demo and the experiments."""
