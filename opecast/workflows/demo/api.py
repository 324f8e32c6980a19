"""`opecast demo`: assess and rank on built-in data whose truth is known."""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd

from opecast.data import demo_task
from opecast.report.result import Result
from opecast.runs.options import RunOptions
from opecast.utilities.files import check_output_file, write_summary
from opecast.utilities.processes import is_rank_zero
from opecast.utilities.terminal import format_number, print_status, print_text

FORMAT = 1
EPISODE_COUNT = 30


@dataclass(repr=False)
class Demo:
    """The two results, with the truths that they were checked against."""

    assessment: Result
    ranking: Result
    true_value: float
    simulated_now: bool

    @property
    def summary(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "assess": self.assessment.summary,
            "true_value": self.true_value,
            "rank": self.ranking.summary,
            "true_returns": "simulated now" if self.simulated_now else "stored",
        }

    def show(self) -> None:
        for heading, result, check in self._list_sections():
            print_text(heading)
            result.show()
            print_text(f"{check}\n")

    def __repr__(self) -> str:
        return "\n\n".join(
            f"{heading}\n{result!r}\n{check}" for heading, result, check in self._list_sections()
        )

    def _repr_html_(self) -> str:
        return "".join(
            f"<h4>{heading}</h4>{result._repr_html_()}<p>{check}</p>"
            for heading, result, check in self._list_sections()
        )

    def _list_sections(self) -> list[tuple[str, Result, str]]:
        low, high = self.assessment.summary["targets"]["new"]["interval"]
        position = "inside" if low <= self.true_value <= high else "outside"
        source = (
            "were just measured in MuJoCo"
            if self.simulated_now
            else "are stored ones: MuJoCo is not installed"
        )
        return [
            (
                "1. assess: what is a new policy worth? A simulated log of digit labels.",
                self.assessment,
                f"The true value is {format_number(self.true_value)}, {position} the interval. "
                "The estimate never saw it.",
            ),
            (
                "2. rank: which policy is best? A simulated HalfCheetah log that none of them wrote.",
                self.ranking,
                f"The true returns {source}. The ranker never saw them.",
            ),
        ]


def demo(**run_options: Any) -> Demo:
    """Run `assess` and `rank` on built-in data, and check both against the truth. Nothing is downloaded.

    The two runs go to `out`/assess and `out`/rank. The other arguments are those of `rank`.
    """
    options = RunOptions(**run_options)
    out, seed = options.out, options.seed
    if out is not None:
        check_output_file(Path(out, "summary.json"), _is_demo_summary)

    def get_part_options(part: str) -> dict[str, Any]:
        return {**run_options, "out": None if out is None else Path(out, part)}

    from opecast.data.supervised import supervised_to_bandit
    from opecast.workflows.assess.api import assess
    from opecast.workflows.rank.api import rank

    print_status("Assessing a policy from a bandit log.")
    log = supervised_to_bandit("digits", seed=seed)
    columns: dict[str, Any] = {
        "context": log.context,
        "action": "action",
        "reward": "reward",
        "propensity": "propensity",
    }
    assessment = assess(log.frame, **columns, targets={"new": "target"}, **get_part_options("assess"))

    print_status("Ranking HalfCheetah policies from a log. This takes a minute or two.")
    simulated_now = find_spec("mujoco") is not None
    ranking = rank(
        demo_task.LOG,
        demo_task.POLICIES,
        truth=_simulate_returns(seed) if simulated_now else demo_task.RETURNS,
        **get_part_options("rank"),
    )
    result = Demo(assessment, ranking, log.true_value, simulated_now)
    if out is not None and is_rank_zero():
        write_summary(Path(out), result.summary)
    return result


def _is_demo_summary(path: Path) -> bool:
    try:
        return {"assess", "true_value", "rank", "true_returns"} <= json.loads(path.read_bytes()).keys()
    except (ValueError, AttributeError):
        return False


def _simulate_returns(seed: int) -> pd.DataFrame:
    from opecast.workflows.rollout.api import rollout

    return rollout(demo_task.ENVIRONMENT, demo_task.POLICIES, EPISODE_COUNT, seed=seed)
