"""Models before they are compiled: metadata, editing and validation."""
