"""A backfill that the daemon of `weightline ui` carries out, and this command follows."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import dagster as dg

from weightline.base.errors import StageFailed
from weightline.store.history import CancellationWatch
from weightline_assets.liveness import will_be_retried
from weightline_assets.steps import RESOURCE_KEY
from weightline_jobs.backfill.outcome import conclude
from weightline_jobs.backfill.partitions import Backfill, Partition
from weightline_jobs.recipe_runs import asset_keys, partition_of
from weightline_jobs.ui_api import Served, ask_ui

_SECONDS_TO_LOAD = 90
_LOADED = """query($keys: [AssetKeyInput!]) { assetNodes(assetKeys: $keys) { id } }"""
_LAUNCH = """mutation($params: LaunchBackfillParams!) {
    launchPartitionBackfill(backfillParams: $params) {
        __typename ... on LaunchBackfillSuccess { backfillId } ... on Error { message } } }"""
_CANCEL = "mutation($id: String!) { cancelPartitionBackfill(backfillId: $id) { __typename } }"
_ACTIVE = ("REQUESTED", "CANCELING", "FAILING")


class _Launched(NamedTuple):
    partitions: dict[str, Partition]
    """By key, those that have not ended."""
    last_asset: dg.AssetKey


class DaemonBackfill:
    def __init__(
        self,
        backfill: Backfill,
        ui: Served,
        on_ended: Callable[[Partition], None],
        say: Callable[[str], None],
    ) -> None:
        self._backfill, self._ui, self._on_ended, self._say = backfill, ui, on_ended, say
        self._launched: dict[str, _Launched] = {}
        self._started: set[str] = set()
        self._names = list(dict.fromkeys(partition.recipe for partition in backfill.to_build))
        self._cancellations = CancellationWatch.from_now(backfill.project.store, self._names)
        self._stopping = False

    def run(self) -> None:
        with dg.DagsterInstance.from_config(str(self._ui.dagster_home)) as instance:
            try:
                for name in self._names:
                    self._launch(name)
                self._follow(instance)
            except KeyboardInterrupt:
                self._cancel()
                self._follow(instance)

    def _cancel(self) -> None:
        self._stopping = True
        self._say("Cancelling the backfill; a training saves first.")
        for backfill_id in self._launched:
            self._graphql(_CANCEL, id=backfill_id)

    def _launch(self, name: str) -> None:
        backfill = self._backfill
        partitions = {
            partition.key: partition for partition in backfill.to_build if partition.recipe == name
        }
        keys = asset_keys(backfill.project, name, backfill.until)
        selection = [{"path": list(key.path)} for key in keys]
        self._wait_until_loaded(name, selection)
        params: dict[str, Any] = {"assetSelection": selection, "partitionNames": list(partitions)}
        if backfill.cluster:
            config = {"config": {"cluster": backfill.cluster}}
            params["runConfigData"] = {"resources": {RESOURCE_KEY: config}}
        answer = self._graphql(_LAUNCH, params=params)["launchPartitionBackfill"]
        if "backfillId" not in answer:
            reason = answer.get("message", answer["__typename"])
            raise StageFailed(f"Dagster refuses to backfill {name}: {reason}")
        self._launched[answer["backfillId"]] = _Launched(partitions, keys[-1])
        self._say(f"Launched {self._ui.url}/runs/b/{answer['backfillId']}. Ctrl-C cancels it.")

    def _wait_until_loaded(self, name: str, selection: list[Any]) -> None:
        """A recipe that has just been written takes the UI a moment to load."""
        deadline = time.monotonic() + _SECONDS_TO_LOAD
        while len(self._graphql(_LOADED, keys=selection)["assetNodes"]) < len(selection):
            if time.monotonic() > deadline:
                raise StageFailed(f"{self._ui.url} has not loaded {name}. See its Deployment page.")
            time.sleep(1)

    def _follow(self, instance: dg.DagsterInstance) -> None:
        while self._launched:
            if not self._ui.process.is_running():
                raise StageFailed("`weightline ui` has stopped. Backfill again to go on.")
            # `weightline cancel` stops the runs that there are, but the daemon would start more.
            if not self._stopping and self._cancellations.is_cancelled(self._names):
                self._cancel()
            for backfill_id in list(self._launched):
                self._look(instance, backfill_id)
            time.sleep(1)

    def _look(self, instance: dg.DagsterInstance, backfill_id: str) -> None:
        partitions, last_asset = self._launched[backfill_id]
        state = instance.get_backfill(backfill_id)  # First: once it is over, the runs are too.
        is_over = state is None or state.status.value not in _ACTIVE
        by_key: dict[str | None, list[dg.DagsterRun]] = defaultdict(list)
        for run in instance.get_runs(dg.RunsFilter.for_backfill(backfill_id), ascending=True):
            if not will_be_retried(run):
                by_key[partition_of(run)].append(run)
        for key, partition in list(partitions.items()):
            # Unpartitioned recipes that it starts from are built first, in a run of their own.
            if not (runs := by_key[None] + by_key[key]):
                continue
            run = runs[-1]
            if by_key[key] and run.status.value == "STARTED" and run.run_id not in self._started:
                self._started.add(run.run_id)
                self._say(f"{partition} has started: {self._ui.url}/runs/{run.run_id}")
            is_last = not run.is_success or last_asset in (run.asset_selection or ())
            if run.is_finished and is_last:
                conclude(partition, self._backfill.project, instance, runs)
                if self._stopping:
                    partition.mark_interrupted()
                self._on_ended(partitions.pop(key))
        if state and state.error and state.status.value == "FAILED":
            for partition in partitions.values():
                partition.status, partition.reason = "failed", state.error.message.strip()
        if is_over or not partitions:
            del self._launched[backfill_id]

    def _graphql(self, query: str, **variables: Any) -> Any:
        try:
            answer = ask_ui(self._ui.url, query, variables, seconds=120)
        except OSError as error:
            raise StageFailed(f"{self._ui.url} does not answer: {error}. Restart it.") from None
        if answer.get("errors"):
            raise StageFailed(f"{self._ui.url} answers: {answer['errors'][0]['message']}")
        return answer["data"]
