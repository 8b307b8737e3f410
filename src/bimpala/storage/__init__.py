"""Paths, atomic writes, and the containers that stored formats are made of."""
