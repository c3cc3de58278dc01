"""Training and evaluating in Unity games, whose agents come, go and decide at their own pace."""

from .engine import UnityEngine, unity_engine

__all__ = ["UnityEngine", "unity_engine"]
