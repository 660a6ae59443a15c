"""`CompileOptions.padding_mask`: computes only the real tokens of a padded batch. See docs/padding.md."""
