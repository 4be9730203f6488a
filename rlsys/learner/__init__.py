"""The update: from scored groups to new weights, on DeepSpeed."""
