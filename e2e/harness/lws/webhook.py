"""The stand-in's admission webhook, which fills in sets and their pods as they are written."""

import base64
import json
import ssl

from aiohttp import web

from e2e.harness.access import WEBHOOK_PORT, Access
from e2e.harness.api import Api, Object
from e2e.harness.lws import objects


async def serve(api: Api, access: Access) -> None:
    app = web.Application()
    app.router.add_post("/", _admit)
    runner = web.AppRunner(app)
    await runner.setup()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(access.server_pem)
    await web.TCPSite(runner, access.host, WEBHOOK_PORT, ssl_context=tls).start()
    path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
    await api.request("POST", path, _configuration(access))


async def _admit(request: web.Request) -> web.Response:
    review = await request.json()
    asked = review.pop("request")
    change = objects.admitted_pod if asked["kind"]["kind"] == "Pod" else objects.defaulted_set
    changed = change(asked["object"])
    patch = [
        {"op": "add", "path": f"/{key}", "value": changed[key]} for key in ("metadata", "spec")
    ]
    response = {
        "uid": asked["uid"],
        "allowed": True,
        "patchType": "JSONPatch",
        "patch": base64.b64encode(json.dumps(patch).encode()).decode(),
    }
    return web.json_response(review | {"response": response})


def _configuration(access: Access) -> Object:
    def hook(group: str, resource: str, operations: list[str]) -> Object:
        rule = {"apiGroups": [group], "apiVersions": ["v1"], "resources": [resource]}
        return {
            "name": f"{resource}.e2e.disagg.dev",
            "rules": [rule | {"operations": operations}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "clientConfig": {
                "url": f"https://{access.host}:{WEBHOOK_PORT}/",
                "caBundle": base64.b64encode(access.ca.read_bytes()).decode(),
            },
        }

    of_a_set = {"matchExpressions": [{"key": objects.NAME, "operator": "Exists"}]}
    return {
        "metadata": {"name": "lws-stand-in"},
        "webhooks": [
            hook("", "pods", ["CREATE"]) | {"objectSelector": of_a_set},
            hook("leaderworkerset.x-k8s.io", "leaderworkersets", ["CREATE", "UPDATE"]),
        ],
    }
