from torchbertscore.review.dashboards import *  # noqa: F403
