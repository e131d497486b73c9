"""Joins the processes that torchrun or Slurm started."""


def is_follower() -> bool:
    return False


def follow() -> None:
    raise NotImplementedError
