"""The built-in encoders by name, and encoders as plain data for config files and saved runs."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import flax.linen as nn
from annotated_types import Interval

from ..utils.errors import MatineeError, unknown
from ..utils.settings import MOST_LAYERS, Size, Widths, check
from . import images
from .entities import EntityEncoder
from .mlp import MLP

# A module, a built-in's name or description, a dict from paths to those, or None for the default.
type Encoder = nn.Module | str | Mapping[str, Any] | None

BUILT_IN: dict[str, type[nn.Module]] = {
    "impala": images.ImpalaEncoder,
    "resnet": images.ResNetEncoder,
    "nature": images.NatureEncoder,
    "simple": images.SimpleEncoder,
    "match3": images.Match3Encoder,
    "small": images.SmallEncoder,
    "fully_connected": images.FullyConnectedEncoder,
    "attention": EntityEncoder,
    "mlp": MLP,
}
_NAMES = {kind: name for name, kind in BUILT_IN.items()}
# The options that data can hold. The others take functions.
_OPTION_TYPES: dict[str, Any] = {
    **dict.fromkeys(("width", "heads", "expansion"), Size),
    **dict.fromkeys(("channels", "sizes"), Widths),
    **dict.fromkeys(("final_relu", "global_pool", "batch_norm", "normed_init"), bool),
    **dict.fromkeys(("layer_norm", "residual"), bool),
    "blocks": Annotated[int, Interval(ge=0, le=MOST_LAYERS)],
    "activation": str,
}


def describe_encoder(encoder: Encoder) -> str | dict[str, Any] | None:
    """`encoder` as data for JSON or YAML, which `ObservationEncoder` accepts in its place.

    A module that data cannot rebuild becomes {"code": "module:Class"}, which is never imported.

    Example:
        describe_encoder(ImpalaEncoder(blocks=1))
        # {"builtin": "impala", "width": 256, "blocks": 1}
    """
    if encoder is None or isinstance(encoder, str):
        return encoder
    if isinstance(encoder, Mapping) and _is_description(encoder):
        return {key: _plain(value) for key, value in encoder.items()}
    if isinstance(encoder, Mapping):
        return {str(path): describe_encoder(part) for path, part in encoder.items()}
    if not isinstance(encoder, nn.Module):
        raise _not_an_encoder(encoder)
    kind = type(encoder)
    code = {"code": f"{kind.__module__}:{kind.__qualname__}"}
    if kind not in _NAMES:
        return code
    description: dict[str, Any] = {"builtin": _NAMES[kind]}
    for name, default in _options(kind).items():
        value = getattr(encoder, name)
        # A description with no width takes the agent's, so an instance always states its own.
        if name == "width" or value != default:
            if callable(value):
                return code
            description[name] = _plain(value)
    return description


def modules_by_prefix(encoder: Encoder, width: int) -> dict[str, nn.Module]:
    """Any accepted form of `encoder` as a module per path prefix; "" is the whole observation."""
    if encoder is None:
        return {}
    if isinstance(encoder, Mapping) and not _is_description(encoder):
        return {str(prefix): _module(part, width) for prefix, part in encoder.items()}
    return {"": _module(encoder, width)}


def _is_description(data: Mapping[str, Any]) -> bool:
    # An observation may have a leaf named "code", but no built-in name has a colon.
    code = data.get("code")
    return "builtin" in data or (isinstance(code, str) and ":" in code)


def _module(encoder: Any, width: int) -> nn.Module:
    if isinstance(encoder, nn.Module):
        return encoder
    if isinstance(encoder, str):
        encoder = {"builtin": encoder}
    if not isinstance(encoder, Mapping) or not _is_description(encoder):
        raise _not_an_encoder(encoder)
    if "builtin" not in encoder:
        raise MatineeError(
            f"The encoder {encoder['code']} is code, which is never imported from a file. "
            "Build the module in Python and pass it as `encoder`."
        )
    given = dict(encoder)
    name = str(given.pop("builtin"))
    if name not in BUILT_IN:
        raise unknown("encoder", name, BUILT_IN)
    kind = BUILT_IN[name]
    known = _options(kind).keys() & _OPTION_TYPES
    options: dict[str, Any] = {"width": width} if issubclass(kind, images.ImageEncoder) else {}
    if kind is MLP:
        options["sizes"] = (width,)
    for option, value in given.items():
        if option not in known:
            raise unknown(f"option of the {name} encoder", option, known)
        options[option] = check(f"{option} of the {name} encoder", value, _OPTION_TYPES[option])
    return kind(**options, parent=None)


def _options(kind: type[nn.Module]) -> dict[str, Any]:
    fields = dataclasses.fields(kind)
    return {field.name: field.default for field in fields if field.name not in ("parent", "name")}


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _not_an_encoder(encoder: Any) -> MatineeError:
    if isinstance(encoder, type) and issubclass(encoder, nn.Module):
        return MatineeError(f"The encoder is a class. Pass an instance: {encoder.__name__}().")
    return MatineeError(
        f"The encoder cannot be {encoder!r}. Pass a flax.linen.Module, the name of a built-in "
        f"({', '.join(BUILT_IN)}), or a dict from observation paths such as 'arm/camera' to either."
    )
