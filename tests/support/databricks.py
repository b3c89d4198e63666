"""A stand-in for a Databricks workspace, for MLflow's real client and Databricks' real SDK.

A real MLflow server keeps the runs. Unity Catalog follows the client's source, and the limits on
tags in Databricks' documentation.
"""

import json
import re

from support.mlflow_proxy import MlflowProxy

USER = "ada@example.com"
_CATALOG = "/api/2.0/mlflow/unity-catalog/"


class Refusal(Exception):
    """Its arguments are a status, a code and a message."""


def _require(condition, message):
    if not condition:
        raise Refusal(400, "INVALID_PARAMETER_VALUE", message)


def _found(things, key):
    if key not in things:
        raise Refusal(404, "RESOURCE_DOES_NOT_EXIST", f"{key} does not exist")
    return things[key]


def _tag(thing, key, value):
    _require(not re.search("[-.,=/:]", key), f"Tag name {key} contains reserved characters")
    _require(len(key) <= 255 and len(value) <= 1000, f"Tag {key} is too long")
    thing["tags"] = [each for each in thing["tags"] if each["key"] != key]
    thing["tags"].append({"key": key, "value": value})
    _require(len(thing["tags"]) <= 50, "Too many tags")
    return {}


class Workspace(MlflowProxy):
    def __init__(self, server, folder):
        super().__init__(server)
        self.models, self.versions, self.files = {}, {}, {}
        self.uploads_to_cut, self._folder, self._numbers = 0, folder, {}

    def answer(self, call):
        try:
            if call.path.startswith(_CATALOG):
                return 200, self._catalog(
                    call.method, call.path.removeprefix(_CATALOG), call.fields
                )
            if call.path.startswith(("/api/2.0/fs/", "/signed/")):
                return 200, self._files(call)
            if call.path.endswith("/scim/v2/Me"):
                return 200, {"userName": USER}
            if call.path.endswith("/experiments/create"):
                _require(call.fields["name"].startswith("/"), "The name must be an absolute path")
                fields = call.fields | {"artifact_location": self._folder.as_uri()}
                return self.relay(call._replace(body=json.dumps(fields).encode()))
            if re.match("/api/2.0/mlflow/(experiments|runs|metrics)/", call.path):
                return self.relay(call)
            raise Refusal(404, "ENDPOINT_NOT_FOUND", call.path)
        except Refusal as refusal:
            status, code, message = refusal.args
            return status, {"error_code": code, "message": message}

    def _catalog(self, method, path, fields):
        if path == "model-versions/search":
            found = re.fullmatch(r"name ?= ?'(.+)'", fields["filter"])
            _require(found, "Only a name can be searched for")
            _found(self.models, found[1])
            versions = [each for (name, _), each in self.versions.items() if name == found[1]]
            at = int(fields.get("page_token", 0))
            more = {"next_page_token": str(at + 1)} if at + 1 < len(versions) else {}
            return {"model_versions": versions[at : at + 1]} | more
        name = fields.get("name", "")
        _require(len(name.split(".")) == 3, "specify all three levels")
        if path == "registered-models/create":
            self.models[name] = {"name": name, "tags": [], "holders": {}}
            return {"registered_model": self.models[name]}
        model = _found(self.models, name)
        match method, path:
            case _, "registered-models/get":
                return {"registered_model": model}
            case _, "registered-models/set-tag":
                return _tag(model, fields["key"], fields["value"])
            case "GET", "registered-models/alias":
                return self._version(name, _found(model["holders"], fields["alias"]))
            case _, "model-versions/create":
                self._numbers[name] = number = self._numbers.get(name, 0) + 1
                version = fields | {"version": str(number), "tags": []}
                for tag in fields["tags"]:
                    _tag(version, **tag)
                self.versions[name, str(number)] = version | {"status": "PENDING_REGISTRATION"}
                return self._version(name, str(number))
        version = _found(self.versions, key := (name, fields["version"]))
        match path:
            case "registered-models/alias":
                _require(version["status"] == "READY", "The version is not ready")
                model["holders"][fields["alias"]] = fields["version"]
            case "model-versions/generate-temporary-credentials":
                return {"credentials": {"storage_mode": "DEFAULT_STORAGE"}}
            case "model-versions/finalize":
                if self.uploads_to_cut:
                    self.uploads_to_cut -= 1
                    raise Refusal(500, "INTERNAL_ERROR", "The upload was cut")
                version["status"] = "READY"
            case "model-versions/set-tag":
                _tag(version, fields["key"], fields["value"])
            case "model-versions/delete":
                del self.versions[key]
                return {}
        return self._version(*key)

    def _version(self, name, number):
        holders = self.models[name]["holders"]
        aliases = [{"alias": alias} for alias, held in holders.items() if held == number]
        return {"model_version": self.versions[name, number] | {"aliases": aliases}}

    def _files(self, call):
        if call.path.endswith("-url"):
            return {"url": f"{self.uri}/signed{call.fields['path']}"}
        if call.path.startswith("/signed/"):
            path = call.path.removeprefix("/signed")
            return (
                self.files.setdefault(path, call.body) if call.method == "PUT" else self.files[path]
            )
        folder = call.path.removeprefix("/api/2.0/fs/directories").rstrip("/") + "/"
        inside = (path.removeprefix(folder) for path in self.files if path.startswith(folder))
        entries = {path.partition("/")[:2] for path in inside}
        return {
            "contents": [
                {"path": folder + name, "is_directory": bool(slash), "file_size": 1}
                for name, slash in entries
            ]
        }
