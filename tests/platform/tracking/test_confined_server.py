import urllib.error
import urllib.request

import pytest
from mlflow import MlflowClient

from support.mlflow_server import MlflowServer
from weightline.store.store import Store

pytestmark = pytest.mark.servers


def test_the_server_serves_its_own_files_and_nothing_beside_them(s3_url, tmp_path):
    (tmp_path / "private").mkdir()
    (file := tmp_path / "private/rows.txt").write_text("a row")
    for folder in ("data", "mlflow-other"):
        Store(s3_url).upload_folder(file.parent, folder)
    options = "--app-name=weightline", f"--artifacts-destination={s3_url}/mlflow"
    with MlflowServer(tmp_path / "server", *options) as server:
        client = MlflowClient(server.uri)

        def read(path):
            with urllib.request.urlopen(f"{server.uri}/{path}") as answer:
                return answer.read()

        own = client.create_run(client.create_experiment("own")).info
        client.log_artifact(own.run_id, file, "model")
        client.create_registered_model("m")
        client.create_model_version("m", f"{own.artifact_uri}/model", own.run_id)
        assert read(f"get-artifact?run_id={own.run_id}&path=model/rows.txt") == b"a row"
        assert read("model-versions/get-artifact?name=m&version=1&path=rows.txt") == b"a row"

        beside = [f"{s3_url}/{each}" for each in ("data", "mlflow-other", "mlflow/%2e%2e/data")]
        runs = [
            client.create_run(client.create_experiment(str(number), place)).info
            for number, place in enumerate([*beside, str(file.parent)])
        ]
        paths = [f"get-artifact?run_id={run.run_id}&path=rows.txt" for run in runs]
        client.create_model_version("m", beside[0])
        for path in [*paths, "model-versions/get-artifact?name=m&version=2&path=rows.txt"]:
            with pytest.raises(urllib.error.HTTPError) as refusal:
                read(path)
            assert b"opens only its own files" in refusal.value.read()
