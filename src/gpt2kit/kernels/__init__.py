"""SIMD kernels, written in Python and compiled by Numba. They know no model or engine.

Kernels take plain addresses, and check nothing: their callers size every buffer.
`docs/architecture.md` is the map.
"""
