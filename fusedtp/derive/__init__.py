"""Finds a plan for a model by running its code on a copy with almost no weights. `search.py` is the place to start."""
