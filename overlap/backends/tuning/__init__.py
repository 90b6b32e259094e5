"""Tuning profiles: their file, the machines that they are for, and what they tell "auto"."""
