"""What stats() reports: bytes, times and the health of the residual."""
