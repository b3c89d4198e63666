"""What a supervisor makes of its ranks' heartbeats."""

from weightline.base.transferred import count_transferred
from weightline.job.events import Reporter
from weightline.runtime.diagnosis import AttemptProgress


def test_a_rank_is_busy_until_the_last_of_its_silent_work_ends():
    progress, shows_progress = AttemptProgress(), []
    report = Reporter(lambda event: shows_progress.append(progress.absorb(event)))
    report.heartbeat()
    shows_progress.clear()

    with report.busy():
        with report.busy():
            pass
        report.heartbeat()
    report.heartbeat()

    assert shows_progress == [True, False]


def test_a_ranks_transfer_is_progress_only_while_bytes_arrive_and_ends_no_start_up():
    progress, shows_progress = AttemptProgress(), []
    report = Reporter(lambda event: shows_progress.append(progress.absorb(event)))

    for arrived in (1, 1, 0, 0, 1):
        count_transferred(arrived)
        report.heartbeat()

    assert shows_progress == [True, True, False, False, True]
    assert not progress.under_way


def test_a_stall_is_not_blamed_on_a_node_that_waits_for_its_peers():
    progress = AttemptProgress()
    done_early, hung = (Reporter(progress.absorb, node, node) for node in range(2))
    hung.advance()
    done_early.waiting = True

    hung.heartbeat()
    done_early.heartbeat()

    assert progress.laggard.node == 1
