from .checker import unity_faults as unity_faults
from .contract import Engine as Engine
from .contract import UnitySupport as UnitySupport
from .contract import unity_support as unity_support
from .files import to_onnx as to_onnx
