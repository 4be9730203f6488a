"""What a job needs of hardware that may not be there, from the model's config alone."""
