"""What has been evaluated, and where it lies: in the context's cells, parked in RAM, or on disk."""
