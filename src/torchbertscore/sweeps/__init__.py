"""Saved runs, from the folders of a sweep to the table and the plot of a paper."""
