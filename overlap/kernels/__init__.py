"""Triton kernels. Only GPU code imports these, since CPU-only torch has no Triton."""
