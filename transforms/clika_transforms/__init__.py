"""Device-neutral graph transforms, one to a file."""
