"""Working with the user's optimizer: its step, its momentum and its state."""
