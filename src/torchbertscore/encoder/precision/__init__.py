"""Linear layers for each dtype and kernel, and the choice among them."""
