"""Which of SLURM's reasons for keeping a job back will pass, and which never will."""

import re
from collections.abc import Callable

from weightline.runtime.clusters.slurm.nodes import Site

_NEVER_PASSES = re.compile(r"BadConstraints|DependencyNeverSatisfied|ReservationDeleted")
_NEVER_PASSES_IN_ITS_PARTITION = re.compile(
    r"Partition(TimeLimit|Config)|(QOS|Account)NotAllowed|MaxMemPerLimit|QOSMin\w+"
    r"|(QOS|Assoc)Max(?!Jobs|Submit)\w*Per(Job|Node)\w*"
)
# Accounts are being reloaded, or an autoscaler is adding nodes.
SECONDS_OF_DOUBT = 600.0

ABOUT_SIZE = re.compile(r"Mem|Cpu|CPU|Billing|TRES|BadConstraints|PartitionConfig")
# sbatch follows every limit's name with the same sentence, which mentions a "job submit limit".
QUEUE_IS_CLOSED = re.compile(r"(Max|Grp)SubmitJob|Required partition not available")
OWN_JOBS_FILL_THE_QUEUE = re.compile(r"QOSMaxSubmitJobPerUser|AssocMaxSubmitJob")


def seconds_to_bear(
    reason: str, partitions: list[str], nodes: int, seconds: int, site: Callable[[], Site]
) -> float | None:
    """How long a job of this size may wait for this reason. None is for ever."""
    if _NEVER_PASSES.fullmatch(reason):
        return 0
    if reason in ("InvalidAccount", "InvalidQOS"):
        # 23.11 says so of jobs that are only waiting their turn, at a site without accounts.
        return SECONDS_OF_DOUBT if site().enforces_accounts else None
    # A job with several partitions shows the reason of whichever was tried last.
    if len(partitions) <= 1 and _NEVER_PASSES_IN_ITS_PARTITION.fullmatch(reason):
        return 0
    # PartitionNodeLimit is also what nodes that are down give.
    if reason in ("PartitionNodeLimit", "PartitionTimeLimit", "PartitionConfig") and partitions:
        known = site()
        if all(known.forbids(each, nodes, seconds) for each in partitions):
            return 0
        if all(known.lacks_nodes(each, nodes) for each in partitions):
            return SECONDS_OF_DOUBT
    return None
