"""The loop IR: scalar expressions over strided views, and the kernels that hold them."""
