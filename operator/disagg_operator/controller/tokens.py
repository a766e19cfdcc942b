"""Worker tokens.

A deployment's token is derived from its uid and the operator's key. So a deleted Secret comes back
with the token that the running pods hold, and the operator never has to read one.
"""

import base64
import hmac
import secrets

from disagg_api.kubernetes import Object
from disagg_api.kubernetes_client import Client
from disagg_operator.resources.kinds import SECRET
from disagg_operator.resources.owner import MANAGER, Owner
from disagg_operator.resources.pods import TOKEN_KEY

KEY_SECRET = f"{MANAGER}-key"


async def load_key(client: Client, namespace: str) -> bytes:
    """Reads the operator's key, creating it on the first run."""
    secret = await client.find(SECRET.path(namespace, KEY_SECRET))
    if secret is None:
        data = {"key": _encoded(secrets.token_bytes(32))}
        secret = SECRET.new({"name": KEY_SECRET}, immutable=True, data=data)
        await client.request("POST", SECRET.path(namespace), secret)
    return base64.b64decode(secret["data"]["key"])


def with_token(secret: Object, owner: Owner, key: bytes) -> Object:
    token = hmac.new(key, f"{owner.uid}".encode(), "sha256").hexdigest()
    return secret | {"data": {TOKEN_KEY: _encoded(token.encode())}}


def _encoded(value: bytes) -> str:
    return base64.b64encode(value).decode()
