"""The driver that repeats graph transforms until nothing changes."""
