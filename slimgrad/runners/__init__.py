"""What the three runners share, and the runner for DDP and FSDP2."""
