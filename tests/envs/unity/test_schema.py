import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from matinee.envs.unity import schema


def test_the_compiled_descriptors_match_the_proto_file(tmp_path):
    protoc = pytest.importorskip("grpc_tools.protoc")
    folder, fresh = Path(schema.__file__).parent, tmp_path / "fresh.binpb"
    flags = [f"-I{folder}", f"--descriptor_set_out={fresh}", "communicator.proto"]
    assert protoc.main(["protoc", *flags]) == 0
    kept = (folder / "communicator.binpb").read_bytes()
    assert FileDescriptorSet.FromString(fresh.read_bytes()) == FileDescriptorSet.FromString(kept)


def test_settings_and_errors_need_neither_the_extra_nor_jax():
    script = (
        "import sys; from matinee.envs.unity import GameQuit, Records, UnitySettings;"
        "UnitySettings(); assert not {'grpc', 'google.protobuf', 'PIL', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
