"""The model, and where its files come from."""

from typing import Literal

from pydantic import Field

from disagg_api.spec.base import Name, ObjectName, Section
from disagg_api.spec.lora import MAX_ADAPTERS, Adapter
from disagg_api.spec.model_volume import ImageReference, ModelVolume


class TokenSecret(Section):
    """On a cluster, the Secret that holds a hub token, for a gated or private model."""

    name: ObjectName
    """A Secret in the deployment's namespace."""
    key: str = Field("token", max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")
    """The key of the token in that Secret."""


class ModelCache(Section):
    """On a cluster, the volume at /models, which keeps downloads. Default: one for each pod."""

    claim_name: ObjectName
    """A PersistentVolumeClaim that all pods can mount. `model.name` may be a folder on it."""


class Model(Section):
    """The model to serve."""

    name: Name
    """A Hugging Face hub id, or a folder with config.json, a tokenizer and safetensors files. The
    folder may be in an object store, as `s3://`, `gs://`, `az://` or `abfss://`."""
    revision: Name | None = None
    """The hub branch, tag or commit. Default: main."""
    served_name: Name | None = None
    """The name that clients put in `model`. Default: `name`."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of the weights that are not quantized. `auto` keeps the checkpoint's, except
    that on the CPU float16 becomes float32, or bfloat16 in a quantized model. Quantized weights
    stay packed."""
    quantization: Literal["none", "int8"] = "none"
    """`int8` rounds a plain checkpoint's weights as they load, with a scale for each output, for
    faster decode in half the memory. It changes the model's answers a little. CPU only."""
    adapters: list[Adapter] | None = Field(None, max_length=MAX_ADAPTERS)
    """LoRA adapters, which requests choose by `model`. Giving a list, even an empty one, makes
    workers keep room for them. After that, a change to the list restarts no worker."""
    token_secret: TokenSecret | None = None
    cache: ModelCache | None = None
    volume: ModelVolume | None = None
    image: ImageReference | None = None
    """On a cluster, an OCI image with the model's files, mounted at /weights. `model.name` is then
    that folder, or one below it."""
