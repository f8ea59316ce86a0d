"""From shards to the inputs of a step: sample order, decoding, caches and staging."""
