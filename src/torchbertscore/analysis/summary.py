from torchbertscore.review.summary import *  # noqa: F403
