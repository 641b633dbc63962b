"""Storing less for the backward pass. It needs no process group.

No layer is replaced. While a module runs, `watch` sees each torch call, and `rules` gives it to a
rule, which says in which of the `forms` autograd is to keep each tensor that the call saves. A call
that has no rule is stock. Under torch.compile, `graphs` puts the same rules into the graph.
"""
