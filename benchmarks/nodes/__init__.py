"""Two hosts of two ranks, as network namespaces: bytes between them, memory, step time and loss.

It needs Linux with `unshare`, `nsenter`, `ip` and `tc`.
"""
