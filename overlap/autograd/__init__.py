"""Gradients, and the products as torch operators."""
