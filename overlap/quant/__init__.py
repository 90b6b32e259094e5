"""Quantisation to per-tensor FP8 and MXFP8."""
