"""The message classes of communicator.proto, built from its compiled descriptors."""

from importlib import resources
from typing import Any

from ...utils.errors import require

type Proto = Any

SERVICE, METHOD = "communicator_objects.UnityToExternalProto", "Exchange"
OK, CLOSING = 200, 400

DecodeError: Any = require("google.protobuf.message", "unity").DecodeError

_files = require("google.protobuf.descriptor_pb2", "unity").FileDescriptorSet.FromString(
    resources.files(__package__).joinpath("communicator.binpb").read_bytes()
)
# With no pool given, this uses a private one, so ML-Agents' own modules can be loaded beside it.
_classes = require("google.protobuf.message_factory", "unity").GetMessages(_files.file)

Message = _classes["communicator_objects.Message"]
Behavior = _classes["communicator_objects.Behavior"]
DemoHeader = _classes["communicator_objects.DemoHeader"]
DemoRecord = _classes["communicator_objects.DemoRecord"]
