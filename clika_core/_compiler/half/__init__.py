"""float16 and bfloat16 are storage formats: values between nodes are float32. See docs/precision.md."""
