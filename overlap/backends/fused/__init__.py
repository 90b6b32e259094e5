"""The "fused" backend, from its choice of method down to its kernel launches."""
