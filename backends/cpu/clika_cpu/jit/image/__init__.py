"""Turns a partition's steps into an image: machine code and tables that hold no address."""
