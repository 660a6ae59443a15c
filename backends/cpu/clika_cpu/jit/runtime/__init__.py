"""What runs the generated code: linking, the worker pool, the step table and memory."""
