"""What a method works on, one bucket in one step, and the ways in which it communicates."""
