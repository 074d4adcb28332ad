"""Working with finished scores: comparisons, rankings, summaries and reports."""
