from torchbertscore.review.reviewer import *  # noqa: F403
