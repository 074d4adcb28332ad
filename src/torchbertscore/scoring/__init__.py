"""The steps from examples to scores."""
