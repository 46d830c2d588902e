"""Writes the typed Python module of a .cube file."""
