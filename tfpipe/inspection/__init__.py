"""What a folder of shards holds."""
