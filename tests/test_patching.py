import gc
from itertools import permutations

import pytest

from slimgrad.patching import intercept, replace


class Stock:
    def calls(self):
        return ["stock"]


class Child(Stock):
    pass


@pytest.mark.parametrize("order", list(permutations("abc")))
@pytest.mark.parametrize("owner", [Stock, Child])
def test_patches_can_be_undone_in_any_order(owner, order):
    before = dict(vars(owner))
    undos = {
        name: intercept(owner, "calls", lambda stock, self, name=name: [*stock(self), name])
        for name in "abc"
    }
    for name in order:
        assert owner().calls() == ["stock", *undos]
        undo = undos.pop(name)
        undo()
        undo()
    assert dict(vars(owner)) == before


def test_a_patch_ends_when_its_object_is_collected():
    class Watcher:
        def around(self, stock, instance):
            return ["watched"]

    stock, watcher = Stock.calls, Watcher()
    intercept(Stock, "calls", watcher.around)
    assert Stock().calls() == ["watched"]
    del watcher
    gc.collect()
    assert Stock.calls is stock


def test_a_later_patch_of_somebody_elses_survives():
    undo = intercept(Child, "calls", lambda stock, self: ["ours"])
    below = Child.calls
    undo_theirs = replace(Child, "calls", lambda self: [*below(self), "theirs"])
    undo()
    assert Child().calls() == ["stock", "theirs"]
    undo_theirs()
    del Child.calls
