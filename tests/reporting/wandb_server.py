"""A loopback stand-in for the W&B server: enough for runs, `wandb sync` and saving a Report."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

ENTITY = "team"
API_KEY = "a" * 40
NO_MORE = {"edges": [], "pageInfo": {"hasNextPage": False, "endCursor": None}}


class WandbServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.operations: list[str] = []
        self.received = b""
        self.run_ids: set[str] = set()
        self.finished_ids: set[str] = set()
        self.reports: list[dict[str, Any]] = []
        # Part of a path or an operation's name, and the HTTP status that it gets.
        self.failures: dict[str, int] = {}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def answer(self, operation: str, variables: dict[str, Any]) -> dict[str, Any]:
        project = {"id": "p", "internalId": "p", "name": "parallelx", "entityName": ENTITY, "entity": {"name": ENTITY}}
        if operation == "UpsertBucket":
            self.run_ids.add(variables["name"])
            bucket = {"id": variables["name"], "name": variables["name"], "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if operation == "upsertView":
            self.reports.append(json.loads(variables["spec"]))
            view = {"id": "VmlldzoxMjM", "name": variables["name"], "project": project, "spec": variables["spec"]}
            return {"upsertView": {"view": view}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if operation == "CreateArtifact":
            return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}
        if operation == "ArtifactType":
            return {"project": {"artifact": None}}
        if operation == "CreateProject":
            return {"upsertModel": {"project": project, "model": project, "inserted": True}}
        viewer = {"id": "u", "entity": ENTITY, "username": "user", "flags": "{}", "teams": NO_MORE}
        server = {"features": [], "cliVersionInfo": {"max_cli_version": "1.0.0"}}
        return {"viewer": viewer, "project": project, "models": NO_MORE, "serverInfo": server}


class _Handler(BaseHTTPRequestHandler):
    server: WandbServer

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.received += body
        is_graphql, is_stream = self.path.endswith("/graphql"), self.path.endswith("/file_stream")
        request = json.loads(body) if is_graphql or is_stream else {}
        operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1] if is_graphql else self.path
        self.server.operations.append(operation)
        status = next((status for part, status in self.server.failures.items() if part in operation), 200)
        reply = {}
        if status == 200 and is_graphql:
            reply = {"data": self.server.answer(operation, request.get("variables") or {})}
        elif status == 200 and request.get("complete"):
            self.server.finished_ids.add(self.path.split("/")[-2])
        encoded = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    do_PUT = do_POST

    def log_message(self, *arguments: Any) -> None:
        pass
