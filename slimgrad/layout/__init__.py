"""Parameters, their buckets and shards, and the state that belongs to them."""
