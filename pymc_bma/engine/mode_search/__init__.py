"""Searches for modes that tempering misses."""
