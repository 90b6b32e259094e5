"""The "cublasmp" backend, and how its operands and layouts differ from ours."""
