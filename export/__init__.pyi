from .behaviour import Engine as Engine
from .behaviour import UnitySupport as UnitySupport
from .behaviour import unity_support as unity_support
from .checker import unity_faults as unity_faults
from .files import to_onnx as to_onnx
