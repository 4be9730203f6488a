"""What comes before a first run: episodes, a trained codec, a model that fits it."""
