"""Tensor and sequence parallelism for Hugging Face models."""
