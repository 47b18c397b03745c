"""Grids, layouts, headers and the gradients of the native operators. Private."""
