"""Choosing words and following paths. What comes out is plain data."""
