"""The Numba engine. `program.py` is the transformer; `docs/architecture.md` is the map."""
