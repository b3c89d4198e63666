"""Plans and tasks for GPUs that are not here."""

from weightline.engine.estimate.training import estimate
from weightline.engine.graph import build_order
from weightline.engine.plan import decide_by_key, make_plan
from weightline.engine.resolver import Resolver
from weightline.job.stage import StageRef
from weightline.recipe.overrides import Overrides

D20 = {"data": {"files": "data"}, "model": {"depth": 20}, "compute": {"gpus_per_node": 8}}
WEIGHTS = StageRef("tiny", "weights")


def with_cluster(lab, **settings):
    cluster = {"kind": "kubernetes", "image": "weightline", **settings}
    lab.settings(default_cluster="big", clusters={"big": cluster})


def planned(lab, name="tiny", overrides=None, fresh=False):
    resolver = Resolver(lab.project, name, overrides or Overrides(), fresh)
    make_plan(resolver, build_order(resolver.recipe, name))
    return resolver


def needs(lab, name="tiny", overrides=None):
    return estimate(planned(lab, name, overrides), name)


def task_of(lab, fresh=False):
    resolver = planned(lab, fresh=fresh)
    return decide_by_key(resolver, resolver.resolve(WEIGHTS)).task()
