"""Linear layers in dtypes below float32, and the choice among them."""
