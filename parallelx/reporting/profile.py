"""The table of where each rank's step went."""

from parallelx.result import Profile, RankProfile

MAX_RANKS = 16


def profile_rows(profile: Profile) -> list[list[str]]:
    """Each rank's shares of the step, under a header. Of many ranks, those that worked longest are shown."""
    busiest = sorted(profile.ranks, key=lambda rank: -rank.working)[:MAX_RANKS]
    step = profile.seconds or 1
    return [["rank", "stage", *RankProfile.PARTS]] + [
        [str(rank.rank), str(rank.stage), *(f"{getattr(rank, part) / step:.0%}" for part in RankProfile.PARTS)]
        for rank in sorted(busiest, key=lambda rank: rank.rank)
    ]
