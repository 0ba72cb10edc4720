"""Ablations: each arm (a set of overrides) is trained with each seed, and the arms are compared.

Importing it loads no JAX.
"""
