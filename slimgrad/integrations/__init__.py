"""Front doors for plain PyTorch, and what every engine's adapter shares."""
