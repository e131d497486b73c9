"""Applies a plan: the mesh, its collectives, and one module or folder per axis."""
