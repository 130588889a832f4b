"""Numba kernels. They know no model or engine."""
