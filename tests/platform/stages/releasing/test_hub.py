"""The hub's real client against a stand-in for the hub, which takes every file inline."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, get_session
from typer.testing import CliRunner

from support.releasing import Shipyard
from weightline.base.errors import InputError, StageFailed
from weightline.engine.graph import build_order
from weightline.engine.lineage import current_artifact
from weightline.engine.materialize import Materializer
from weightline.engine.resolver import Resolver
from weightline.engine.retention.collect import root_keys
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline.recipe.overrides import Overrides
from weightline.recipe.release import HubRepo
from weightline.runtime.supervisor import Supervisor
from weightline.stages.releasing.hub import Hub, refuse_shared_repository
from weightline_jobs.cli.commands import app

TOKEN = "hf_for-the-stand-in"
FULL = "Private repository storage limit reached, please upgrade your plan"
RELEASE = {"hub": {"repo": "lab/tiny"}}


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.answer(self.server, self.path.partition("?")[0], body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    do_POST = do_GET

    def answer(self, hub, path, body):
        url = f"{hub.url}/lab/tiny"
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {}
        match path.split("/")[2:]:
            case ["whoami-v2"]:
                return 200, {"name": "me", "orgs": hub.orgs, "auth": {"accessToken": hub.token}}
            case ["validate-yaml"]:
                return 200, {}
            case [*_, "auth-check", "write"]:
                return (200, {}) if hub.may_write else (403, {"error": "Forbidden"})
            case [*_, "lfs", "objects", "batch"]:
                return (403, {"error": FULL}) if hub.full else (200, {"objects": []})
            case [*_, "commit", "main"] if hub.full:
                return hub.full, {"error": FULL}
            case ["repos", "create"] if hub.private is None:
                hub.private = json.loads(body).get("visibility") == "private"
                return 200, {"url": url}
            case ["repos", "create"]:
                return 409, {"url": url}
            case ["models", "lab", "tiny"] if hub.private is not None:
                return 200, {"id": "lab/tiny", "private": hub.private}
            case ["tiny", "resolve", "main", name] if name in hub.files:
                return 200, hub.files[name]
            case [*_, "tree", "main"]:
                listed = ({"type": "file", "path": p, "size": 1, "oid": "0"} for p in hub.files)
                return 200, list(listed)
            case [*_, "preupload", "main"]:
                inline = {"uploadMode": "regular", "shouldIgnore": False}
                return 200, {"files": [file | inline for file in json.loads(body)["files"]]}
            case [*_, "commit", "main"] if hub.broken:
                return 400, {"error": f"no room for {TOKEN}"}
            case [*_, "commit", "main"]:
                for line in map(json.loads, body.splitlines()[1:]):
                    change = line["value"]
                    hub.files.pop(change["path"], None)
                    if line["key"] == "file":
                        hub.files[change["path"]] = base64.b64decode(change["content"])
                hub.commits += 1
                commit = f"{hub.commits:040}"
                return 200, {"commitOid": commit, "commitUrl": f"{url}/commit/{commit}"}
        return 404, {}

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.private, hub.files, hub.commits, hub.broken = None, {}, 0, False
        hub.token, hub.orgs, hub.may_write, hub.full = {"role": "write"}, [{"name": "Lab"}], True, 0
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # It has a client of its own.
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        client = type(get_session())
        send = client.send

        def send_to_the_stand_in_only(self, request, **options):
            if not str(request.url).startswith(f"{hub.url}/"):
                pytest.fail(f"{request.url} is not the stand-in")
            return send(self, request, **options)

        monkeypatch.setattr(client, "send", send_to_the_stand_in_only)
        monkeypatch.setattr(Supervisor, "run", lambda self: pytest.fail("a job was launched"))
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def release(lab, **hub):
    lab.recipe(release={"hub": RELEASE["hub"] | hub})
    materializer = Materializer(Resolver(lab.project))
    materializer.materialize(StageRef("tiny", "report"), Observer())
    return materializer.materialize(StageRef("tiny", "release"), Observer())


def run(lab, *arguments):
    return CliRunner().invoke(app, ["run", "tiny", "--project", str(lab.root), *arguments])


def test_run_pushes_the_export_privately_and_once(lab, hub):
    hub.files = {"LICENSE": b"mine", "model-00001-of-00002.safetensors": b"of an earlier model"}
    lab.recipe(release=RELEASE)

    done = run(lab, "--json")

    last = json.loads(done.stdout)["stages"][-1]
    assert (last["stage"], last["status"]) == ("release", "built")
    assert release(lab).status == "reused"
    assert hub.private and hub.commits == 1
    store = lab.project.store
    export = current_artifact(store, "tiny", "hf_export")
    exported = {file.path: store.storage.read(file.stored_at) for file in export.files}
    assert hub.files == exported | {"LICENSE": b"mine"}
    assert TOKEN not in done.output
    written = (path for path in lab.root.rglob("*") if path.is_file())
    assert not any(TOKEN.encode() in path.read_bytes() for path in written)


def test_going_back_is_a_new_release_and_gc_keeps_them_all(lab, hub):
    keys = {release(lab, private=private).manifest.key for private in (True, False, True)}

    assert hub.commits == len(keys) == 3
    lab.project.store.storage.delete_tree("uses")
    assert keys <= root_keys(lab.project.store, older_than=0, built=())


def test_the_hub_follows_a_rollback(lab, hub, monkeypatch):
    lab.recipe(release=RELEASE)
    yard = Shipyard(lab, monkeypatch)
    yard.run("a")
    yard.run("b")
    hub.broken = True
    with pytest.raises(StageFailed, match="is now version 1, but the hub is not"):
        yard.roll_back()

    hub.broken = False
    yard.roll_back()
    assert (yard.champion(), hub.files["name.txt"], hub.commits) == ("a", b"a", 3)


def test_a_public_repository_gets_only_what_was_meant_to_be_public(lab, hub):
    release(lab, private=False)
    assert hub.private is False

    with pytest.raises(InputError, match="lab/tiny, which is public"):
        release(lab)
    assert hub.commits == 1


def test_one_that_became_public_during_training_gets_nothing(lab, hub, monkeypatch):
    monkeypatch.setattr(Materializer, "preflight", lambda *_: setattr(hub, "private", False))

    with pytest.raises(InputError, match="which is public"):
        release(lab)
    assert not hub.files


def test_a_failed_push_hides_the_token_and_is_made_by_the_next_run(lab, hub):
    hub.broken = True
    with pytest.raises(StageFailed, match=r"no room for \*\*\*"):
        release(lab)

    hub.broken = False
    assert (release(lab).status, hub.commits) == ("built", 1)


@pytest.mark.parametrize(("token", "message"), [("", "no token"), ("hf_old", "refuses the token")])
def test_a_token_that_cannot_push_is_refused_before_training(lab, monkeypatch, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    lab.recipe(release=RELEASE, train={"max_steps": 21})

    done = run(lab)

    assert isinstance(done.exception, InputError) and message in str(done.exception)


def fine_grained(name, permission):
    scope = {"entity": {"name": name}, "permissions": [permission]}
    return {"role": "fineGrained", "fineGrained": {"scoped": [scope]}}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"token": {"role": "read"}}, "the token is read-only"),
        ({"token": fine_grained("lab", "repo.content.read")}, "no permission to write"),
        ({"token": fine_grained("lab/other", "repo.write")}, "no permission to write"),
        ({"orgs": []}, "no member of lab"),
        ({"private": True, "may_write": False}, "refuses the token"),
        ({"private": True, "full": 403}, r"storage on the hub is full \(Private repository"),
    ],
)
def test_the_check_before_training_tells_a_token_from_a_quota(hub, state, message):
    vars(hub).update(state)

    with pytest.raises(InputError, match=message):
        Hub(HubRepo(repo="lab/tiny"), "The repository is lab/tiny").check()


@pytest.mark.parametrize("scope", ["lab", "Lab/Tiny"])
@pytest.mark.parametrize("private", [None, True])
def test_a_fine_grained_token_that_may_write_passes(hub, scope, private):
    hub.token, hub.private, hub.orgs = fine_grained(scope, "repo.write"), private, []

    Hub(HubRepo(repo="lab/tiny"), "The repository is lab/tiny").check()

    assert (hub.private, hub.files) == (private, {})


@pytest.mark.parametrize("status", [400, 403])
def test_a_quota_that_shows_only_at_the_push_is_not_blamed_on_the_token(lab, hub, status):
    hub.full = status

    with pytest.raises(InputError, match="storage on the hub is full"):
        release(lab)


@pytest.mark.parametrize("repo", ["tiny", "a/b/c", "lab/my model", "lab/a--b", "lab/x.git", "a/b."])
def test_a_bad_name_is_refused_with_its_line(empty_lab, repo):
    empty_lab.recipe(release={"hub": {"repo": repo}})

    with pytest.raises(InputError, match=r"tiny.yaml:\d+: release.hub.repo .* OWNER/NAME"):
        empty_lab.project.recipe("tiny")


@pytest.mark.parametrize(
    ("setting", "last"),
    [
        ("compute.retries=1", "release"),
        ("train.max_steps=5", "report"),
        ("release.hub.private=false", "report"),
    ],
)
def test_a_trial_is_never_released(empty_lab, setting, last):
    empty_lab.recipe(release=RELEASE)
    resolver = Resolver(empty_lab.project, "tiny", Overrides((setting,)))

    assert build_order(resolver.recipe, "tiny")[-1].stage == last


def test_a_variant_does_not_inherit_the_repository(empty_lab):
    empty_lab.recipe(release=RELEASE)
    empty_lab.recipe("variant", base={"extends": "tiny"})

    with pytest.raises(InputError, match="is inherited by variant"):
        Resolver(empty_lab.project).resolve(StageRef("variant", "release"))


def test_a_readme_that_someone_edited_stays(lab, hub):
    release(lab)
    card = hub.files["README.md"]
    hub.files["README.md"] = edited = card.replace(b"## Data", b"## Licence\n\nMine.\n\n## Data")

    release(lab, private=False)

    assert (hub.files["README.md"], hub.files["MODEL_CARD.md"]) == (edited, card)


def test_two_recipes_cannot_push_to_one_repository(empty_lab):
    empty_lab.recipe(release=RELEASE)
    empty_lab.recipe("variant", base={"extends": "tiny"})
    refuse_shared_repository(empty_lab.project.recipe("tiny"))

    empty_lab.recipe("other", release=RELEASE)
    with pytest.raises(InputError, match="to which other also pushes"):
        refuse_shared_repository(empty_lab.project.recipe("tiny"))


def test_a_shared_export_is_pushed_under_the_name_of_the_recipe_that_releases_it(lab, hub):
    lab.recipe("second", description="The second one.", release=RELEASE)
    materializer = Materializer(Resolver(lab.project))

    for ref in build_order(materializer.resolver.recipe, "second"):
        materializer.materialize(ref, Observer())

    assert b"# second\n\nThe second one.\n" in hub.files["README.md"]
