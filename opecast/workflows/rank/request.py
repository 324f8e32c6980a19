"""The validated inputs of a ranking run."""

from typing import NamedTuple

from opecast.data.episodes.log import EpisodeLog
from opecast.data.ranking.policy_tables import UserWorkers
from opecast.data.sequential.trajectories import Trajectories
from opecast.policies.protocol import Policy
from opecast.workflows.rank.saved import SavedRanker


class RankingRequest(NamedTuple):
    log: Trajectories
    policies: dict[str, Policy]
    discount: float | None
    horizon: int | None
    truth: dict[str, float] | None
    deployed: dict[str, float] | None
    user_workers: UserWorkers
    saved: SavedRanker | None
    scoring: str
    effort: float
    episodes: EpisodeLog | None = (
        None  # the same log, with the policies as its targets, if it came from a table
    )
