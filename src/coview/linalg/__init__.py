"""Moments, the CCA solve, ridge selection and sparse weights."""
