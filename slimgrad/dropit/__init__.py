"""Storing less for the backward pass. It needs no process group.

No layer is replaced. While a module runs, `watch` sees each torch call, and a rule in `layers`,
`lossless`, `quantize`, `rebuild` or `head` says in which of the `forms` autograd is to keep each
tensor that the call saves. Under torch.compile, `graphs` puts the same rules into the graph.
"""
