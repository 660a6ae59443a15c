"""The JIT: generates vector code for the loop IR, and runs it on a native step table and worker pool."""
