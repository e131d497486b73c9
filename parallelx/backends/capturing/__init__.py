"""Decoding without Python between the matmuls: one step's operators are captured, and run again for each token."""
