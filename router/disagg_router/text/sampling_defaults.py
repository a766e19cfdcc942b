"""The sampling values for requests that give none: the spec's, or else the model's own."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from disagg_api.errors import ConfigError
from disagg_api.model_files import read_json
from disagg_api.spec.router import SamplingDefaults

# The spec, generation_config.json and a request all have these names.
_FIELDS = [name for name in SamplingDefaults.model_fields if name != "use_generation_config"]


def sampling_defaults(folder: Path, settings: SamplingDefaults) -> dict[str, Any]:
    """Raises ConfigError."""
    path = folder / "generation_config.json"
    config = read_json(path) if settings.use_generation_config and path.is_file() else {}
    if config.get("do_sample") is False:
        config["temperature"] = 0
    chosen = config | settings.model_dump(exclude_none=True)
    try:
        checked = SamplingDefaults.model_validate({to_camel(f): chosen.get(f) for f in _FIELDS})
    except ValidationError as error:
        problem = error.errors()[0]
        name = problem["loc"][0]
        raise ConfigError(
            f"model.name: {path} has a default for {name} that cannot be used "
            f"({problem['msg']}); correct it, or set router.sampling.{name}"
        ) from None
    return checked.model_dump(include={*_FIELDS}, exclude_none=True)
