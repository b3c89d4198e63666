"""Measures a real training's memory: the most bytes that torch's CPU allocator had out at once."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def peak_tensor_bytes():
    """Around a training. The list that it yields gets the peak up to the end of the last step."""
    import torch

    from weightline.ml.train.rank_agreement import Peers

    peak, on_step_end = [], Peers.on_step_end
    profile = torch.autograd.profiler.profile(profile_memory=True)

    def watched(peers, args, state, *more, **options):
        if state.global_step == state.max_steps:
            stack.close()
            peak.append(_peak(profile.kineto_results.experimental_event_tree()))
        return on_step_end(peers, args, state, *more, **options)

    with mock.patch.object(Peers, "on_step_end", watched), contextlib.ExitStack() as stack:
        stack.enter_context(profile)
        yield peak


@contextlib.contextmanager
def peak_of_block():
    """The list that it yields gets the most that this thread had added at once."""
    import torch

    peak = []
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield peak
    peak.append(_peak(profile.kineto_results.experimental_event_tree()))


def _peak(events):
    """By address, so that freeing what an earlier training left counts for nothing."""
    live, now, peak = {}, 0, 0
    for _, address, size in sorted(_allocations(events), key=lambda each: each[0]):
        now += max(size, 0) - live.pop(address, 0)
        if size > 0:
            live[address], peak = size, max(peak, now)
    return peak


def _allocations(events):
    for event in events:
        if event.tag.name == "Allocation":
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size
        yield from _allocations(event.children)
