"""Finalized graphs on disk: the format that compiled files and the cache of plans share, and those two."""
