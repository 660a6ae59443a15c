"""The hooks, what they register, and how plugins are found."""
