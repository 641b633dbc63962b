"""slimgrad against DiLoCo, SparseLoCo and DeMo at equal bytes: ``python -m benchmarks.contest``.

It draws its tables from the runs in benchmarks/published/. To make all of them again, give
--train and a new file for --journal.
"""
