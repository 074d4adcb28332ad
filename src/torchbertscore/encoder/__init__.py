"""Finding, loading and running encoders: the only place that knows a model's insides."""
