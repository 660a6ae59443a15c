"""Attention for decoders."""
