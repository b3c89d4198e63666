import gc
import json
import os
import signal

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

# Set before any library reads them, and inherited by every process that a test starts.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DAGSTER_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    GCSFS_NO_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    NO_GCE_CHECK="true",
    OMP_NUM_THREADS="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    WEIGHTLINE_PLAN_OFFLINE="1",
    WEIGHTLINE_PROGRESS_EVERY="1h",  # Or what a command prints would depend on the machine's load.
)
for name in ("DAGSTER_HOME", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)
# A shell ignores Ctrl-C for a command in the background. Dagster would copy that to SIGTERM, and
# every process that a test starts would inherit both.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = [
    "support.warm",
    "support.schedule",
    "support.chaos",
    "support.rigs",
    "support.containers",
    "support.kube",
    "support.slurm",
    "support.recovery",
    "support.gpu",
]

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")
# Otherwise examples also draw on the constants of whichever modules earlier tests have imported.
providers._get_local_constants = providers.Constants


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' millions of objects last, so the collector need never look at them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_was_imported_meanwhile():
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _collect_garbage_rarely():
    gc.set_threshold(20_000)  # For each test, since a training in this process sets it back.


@pytest.fixture
def empty_lab(tmp_path):
    """A project with the tiny recipe and its text, and nothing built."""
    from support.lab import Lab

    lab = Lab(tmp_path / "my lab é").with_tiny_recipe()
    yield lab
    lab.close()


@pytest.fixture(scope="session")
def built_lab(tmp_path_factory):
    """The same after one `weightline run tiny`, whose outputs are kept. Change nothing in it."""
    from support.lab import Lab, shared_folder
    from support.warm import cold

    with shared_folder(tmp_path_factory, "built") as folder:
        lab = Lab(folder / "première [lab]")
        if not (folder / "run.json").exists():
            with cold():  # So one whole run starts each process as it does for a user.
                done = lab.with_tiny_recipe().cli("run", "tiny", "--json")
            (folder / "run.txt").write_text(done.stderr)
            (folder / "run.json").write_text(done.stdout)
    lab.first_run = {s["stage"]: s for s in json.loads((folder / "run.json").read_text())["stages"]}
    lab.first_progress = (folder / "run.txt").read_text()
    return lab


@pytest.fixture
def lab(built_lab, tmp_path):
    """A copy of the built project, in another place, to change at will."""
    lab = built_lab.copy_to(tmp_path / "moved lab é")
    yield lab
    lab.close()
