"""What the released docs show, and the specs and checkpoints that release 0.1 stored.

A later release may add names, keys and methods, and may change what `auto` chooses for a fresh run.
Any other failure here breaks a user's script or checkpoint: fix the product, not the test.
"""
