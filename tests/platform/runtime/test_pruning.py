from hypothesis import given
from hypothesis import strategies as st

from weightline.recipe.checkpoints import CheckpointPolicy
from weightline.runtime.pruning import checkpoints_to_keep
from weightline.store.checkpoints import Save


def save(step, loss=None):
    metrics = {} if loss is None else {"validation_loss": loss}
    return Save(step=step, strategy="ddp", world_size=1, metrics=metrics)


steps = st.integers(1, 30)
saves = st.lists(st.builds(save, steps, st.none() | st.floats()), unique_by=lambda each: each.step)
policy = st.builds(
    CheckpointPolicy,
    keep_last=st.integers(1, 4),
    keep_best=st.integers(0, 3),
    keep_every=st.none() | steps,
    keep_after_finish=st.none() | st.integers(0, 4),
)
policies = st.lists(policy, min_size=1, max_size=3)


@given(saves, policies, st.sets(steps), st.sets(steps), st.booleans())
def test_newest_pinned_and_loading_checkpoints_survive(saves, policies, pinned, loading, finished):
    complete = {each.step for each in saves}
    kept = checkpoints_to_keep(saves, policies, [(s, "child") for s in pinned], loading, finished)
    assert (pinned | loading) & complete <= kept.keys() <= complete
    assert finished or max(kept, default=None) == max(complete, default=None)


@given(saves, policies, st.booleans())
def test_policies_add_up_in_any_order_and_a_second_pruning_removes_nothing(saves, policies, done):
    kept = checkpoints_to_keep(saves, policies, finished=done)
    alone = [checkpoints_to_keep(saves, [each], finished=done) for each in policies]
    assert kept.keys() == set().union(*alone)
    assert kept == checkpoints_to_keep(saves[::-1], policies[::-1], finished=done)
    assert kept == checkpoints_to_keep([s for s in saves if s.step in kept], policies, (), (), done)


@given(saves, policies)
def test_pruning_after_each_save_leaves_what_pruning_once_would(saves, policies):
    left = []
    for new in sorted(saves, key=lambda each: each.step):
        kept = checkpoints_to_keep([*left, new], policies)
        left = [each for each in [*left, new] if each.step in kept]
    assert [each.step for each in left] == list(checkpoints_to_keep(saves, policies))


def test_each_key_keeps_what_it_says():
    saves = [save(100, 3.0), save(200, 1.0), save(300, float("nan")), save(900), save(1000, 2.0)]
    policy = CheckpointPolicy(keep_last=1, keep_best=1, keep_every=300, keep_after_finish=0)
    lasting = {200: ["keep_best"], 300: ["keep_every"], 900: ["keep_every"]}
    assert checkpoints_to_keep(saves, [policy]) == lasting | {1000: ["keep_last", "newest"]}
    assert checkpoints_to_keep(saves, [policy], finished=True) == lasting
    assert len(checkpoints_to_keep(saves, [], finished=True)) == 5


def test_the_step_for_more_steps_is_kept_unless_keep_after_finish_is_set():
    saves = [
        Save(step=n, strategy="ddp", world_size=1, for_more_steps=n == 2) for n in (1, 2, 3, 4)
    ]

    def kept(finished, **policy):
        return list(checkpoints_to_keep(saves, [CheckpointPolicy(**policy)], finished=finished))

    assert kept(True, keep_last=1) == kept(False, keep_last=1, keep_after_finish=0) == [2, 4]
    assert kept(True, keep_after_finish=0) == []
