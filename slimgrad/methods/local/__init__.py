"""The parts of `local_steps`: its messages, the notes beside them, and what is under way."""
