from torchbertscore.review.dashboards import *  # noqa: F403
from torchbertscore.review.dashboards import _wandb_table


def define_maxima(*args):
    pass


def for_wandb(run, review, tables, rename=str):
    return {rename(key): _wandb_table(table) for key, table in tables.items()}
