"""The shard format, frame sampling, transforms, input specs and the batch loader."""
