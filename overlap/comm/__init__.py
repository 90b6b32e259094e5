"""Groups of ranks: how they agree, what they can reach, and the memory that they share."""
