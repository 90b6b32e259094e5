"""The local product: which kernel runs it, and the works that prepare its operands."""
