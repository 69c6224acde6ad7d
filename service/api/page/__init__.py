"""The page at `/`, on which a person tries the model."""
