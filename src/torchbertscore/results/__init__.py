"""The values that scoring returns, and their statistics and figures."""
