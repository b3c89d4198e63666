"""What can be said of k8s/ without a cluster."""

import re
import shutil
import tomllib

import pytest
import yaml

from support.deployment import K8S
from weightline.engine.project import Project
from weightline.recipe.compute import LEAST_GRACE_SECONDS
from weightline.runtime.clusters.kubernetes.checkup import PERMISSIONS


def read(path):
    return list(yaml.safe_load_all((K8S / path).read_text()))


def objects(kind):
    files = sorted([*K8S.glob("base/*.yaml"), *K8S.glob("trial/*.yaml")])
    found = (each for file in files for each in read(file))
    return {each["metadata"]["name"]: each for each in found if each.get("kind") == kind}


def granted(account):
    bindings = objects("RoleBinding").values()
    roles = [b["roleRef"]["name"] for b in bindings for s in b["subjects"] if s["name"] == account]
    rules = [rule for role in roles for rule in objects("Role")[role]["rules"]]
    return {(name, verb) for rule in rules for name in rule["resources"] for verb in rule["verbs"]}


@pytest.fixture
def instance():
    return read("base/dagster/dagster.yaml")[0]


@pytest.fixture
def project(tmp_path, monkeypatch):
    [generator, _] = read("base/kustomization.yaml")[0]["configMapGenerator"]
    for literal in generator["literals"]:
        monkeypatch.setenv(*literal.split("=", 1))
    return Project(shutil.copytree(K8S / "base/project", tmp_path / "project"))


def test_run_pods_may_do_what_the_cluster_calls_need_and_workers_nothing(instance, project):
    needed = {(name, verb) for name, verbs in PERMISSIONS.items() for verb in verbs}
    worker = project.settings.clusters["kubernetes"].service_account

    assert granted(instance["run_launcher"]["config"]["service_account_name"]) == needed
    assert worker in objects("ServiceAccount") and granted(worker) == set()
    launching = {("jobs", "list"), ("jobs/status", "get")}
    assert granted("dagster") - needed == launching
    assert not objects("ClusterRole") and not objects("ClusterRoleBinding")


def test_nothing_is_exposed_and_no_password_is_supplied():
    for service in objects("Service").values():
        assert service["spec"].keys() == {"selector", "ports"}
    assert not objects("Ingress") and not objects("Secret")
    for secret in read("base/kustomization.yaml")[0]["secretGenerator"]:
        assert "literals" not in secret and secret["envs"][0].endswith(".env")
    assert "k8s/**/*.env" in (K8S.parent / ".gitignore").read_text().split()


def test_the_mlflow_that_people_reach_has_no_way_into_the_bucket():
    """It would serve any of its files, to whoever names their folder as a run's."""
    pods = {n: d["spec"]["template"]["spec"] for n, d in objects("Deployment").items()}

    assert pods["mlflow"]["serviceAccountName"] == "mlflow" and granted("mlflow") == set()
    secrets = re.findall(r"secret(?:Key)?Ref': {'name': '(\w+)", str(pods["mlflow"]))
    assert secrets == ["postgres"]
    assert "--artifacts-only" in pods["mlflow-files"]["containers"][0]["command"][-1]


def test_run_pods_see_the_project_that_the_code_location_sees(instance):
    code = objects("Deployment")["code"]["spec"]["template"]["spec"]
    run = instance["run_launcher"]["config"]["run_k8s_config"]
    [helm] = read("helm-values.yaml")[0]["dagster-user-deployments"]["deployments"]
    [container] = code["containers"]

    assert code["volumes"] == run["pod_spec_config"]["volumes"][1:] == helm["volumes"]
    mounts = run["container_config"]["volumeMounts"][1:]
    assert container["volumeMounts"] == mounts == helm["volumeMounts"]
    assert container["envFrom"] == run["container_config"]["envFrom"]


def test_every_recipe_is_shipped_and_has_time_to_save_after_terminate(instance, project):
    run = instance["run_launcher"]["config"]["run_k8s_config"]["pod_spec_config"]
    grace = run["terminationGracePeriodSeconds"]
    shipped = read("base/project/kustomization.yaml")[0]["configMapGenerator"][0]["files"]

    assert shipped == [f"recipes/{name}.yaml" for name in project.recipe_names()]
    for name in project.recipe_names():
        assert (project.recipe(name).compute.grace_period or LEAST_GRACE_SECONDS) < grace
    assert grace < instance["run_monitoring"]["cancel_timeout_seconds"]


def test_the_images_get_what_the_package_is_built_from_and_run_as_the_pods_user():
    package = tomllib.loads((K8S.parent / "pyproject.toml").read_text())
    dockerfile = (K8S / "Dockerfile").read_text()
    sent = re.findall(r"^!(.+)", (K8S.parent / ".dockerignore").read_text(), re.MULTILINE)
    folders = package["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    extras = re.findall(r"^ARG EXTRAS=(\S+)", dockerfile, re.MULTILINE)

    assert {folder.split("/")[0] for folder in folders} | {package["project"]["readme"]} < set(sent)
    assert all((K8S.parent / path).exists() for path in sent)
    assert set(",".join(extras).split(",")) <= package["project"]["optional-dependencies"].keys()
    assert re.findall(r"^USER (.+)", dockerfile, re.MULTILINE) == ["65534:65534"] * 2
