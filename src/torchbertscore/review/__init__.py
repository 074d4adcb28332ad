"""Following a live training run: its figures, its best epoch, its dashboards and its folder."""
