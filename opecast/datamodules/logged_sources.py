"""Bandit DataModules whose constructors are a config: a table on disk, or a simulated log."""

from typing import Any

import pandas as pd

from opecast.data.bandit.columns import Always, Columns, build_named_targets
from opecast.data.bandit.encoding import build_tensor_spec
from opecast.data.bandit.tables import read_bandit_log, read_unlabelled_rows
from opecast.data.supervised import supervised_to_bandit
from opecast.data.tables import ReadOptions, read_table
from opecast.data.tables.header import normalize_name
from opecast.datamodules.logged import LoggedDataModule
from opecast.datamodules.steps import StepDataModule
from opecast.utilities.errors import InputError


class TableDataModule(LoggedDataModule):
    """A log in a file. The arguments are the flags of `opecast assess`.

    A table without the reward column can only be predicted: under the targets, or else under every action.

    Args:
        row_id: The column that identifies each row in the predictions. By default, its number in the file.
    """

    def __init__(
        self,
        path: str,
        context: list[str],
        action: str,
        reward: str,
        propensity: float | str | None = None,
        target: list[str] | None = None,
        target_probs: list[str] | None = None,
        always: list[str | float] | None = None,
        continuous: bool = False,
        action_features: str | None = None,
        batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        seed: int = 0,
        categorical: list[str] | None = None,
        row_id: str | None = None,
    ) -> None:
        targets = build_named_targets(target or (), target_probs or (), always or ())
        self.path, self.row_id = path, row_id
        self.columns = Columns(
            context,
            action,
            reward,
            propensity,
            targets,
            continuous,
            None,
            action_features,
            categorical=categorical or (),
        )
        self._log_error: InputError | None = None
        try:
            log = read_bandit_log(path, self.columns)
        except InputError as error:
            table = read_table(path, context, required_only=True, optional=[reward])
            if normalize_name(reward) in map(normalize_name, table.columns):
                raise
            StepDataModule.__init__(self, seed)
            self._log_error = error
        else:
            super().__init__(log, None, batch_size, steps_per_epoch, seed)
            self._row_names = log.row_names

    @property
    def spec(self) -> dict[str, Any]:
        # The checkpoint's spec replaces this placeholder.
        return build_tensor_spec(1, 2) if self._log_error else super().spec

    def digest(self) -> str:
        if self._log_error:
            raise self._log_error
        return super().digest()

    def describe_queries(self) -> Any:
        row_ids = self._row_names
        if self.row_id is not None:
            table = read_table(
                self.path, [self.row_id], required_only=True, options=ReadOptions(label_columns=[self.row_id])
            )
            row_ids = pd.Index(table.frame[table.resolve(self.row_id)])
        return row_ids, *super().describe_queries()[1:]

    def setup(self, stage: str) -> None:
        if not self._log_error:
            super().setup(stage)
            return
        if stage != "predict":
            raise self._log_error
        self.encoding = self.module.encoding
        self.labels = None if self.encoding.labels is None else tuple(self.encoding.labels)
        targets = self.columns.targets or {label: Always(label) for label in self.labels or ()}
        if not targets:
            raise InputError(
                f"{self.path} has no rewards, so name the actions to predict with `target` or `always`."
            )
        options = ReadOptions(label_columns=self.encoding.contexts.categorical_columns)
        pool = read_unlabelled_rows(
            self.path, self.encoding.contexts.columns, targets, self.labels, options=options
        )
        self._action_table, self._candidates = self._to_tensor(self.encoding.build_action_table()), None
        self._row_names = pool.row_names
        self.query(pool.features, pool.targets)


class SupervisedDataModule(LoggedDataModule):
    """A log simulated from labelled data. The arguments are those of `supervised_to_bandit`."""

    def __init__(
        self,
        source: str = "diabetes",
        label: str | None = None,
        noise: float = 0.3,
        target_noise: float = 0.1,
        bias_feature: str | None = None,
        bias_quantile: float = 0.4,
        batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        seed: int = 0,
    ) -> None:
        simulated = supervised_to_bandit(
            source, label, noise, target_noise, bias_feature, bias_quantile, seed=seed
        )
        log = read_bandit_log(simulated.frame, simulated.columns())
        super().__init__(log, None, batch_size, steps_per_epoch, seed)
