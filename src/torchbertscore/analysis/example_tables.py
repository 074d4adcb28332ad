from torchbertscore.review.example_tables import *  # noqa: F403
