"""The check that a model, run in ONNX Runtime, acts as the JAX policy does."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..agents.model import Model
from ..agents.policy import Policy
from ..utils.errors import MatineeError
from ..utils.specs import Category, Entities, Image, Leaf, flat, leaves, map_leaves, stored_dtype
from .forms import Form, Inputs, Outputs
from .runtime import runner

_TOLERANCE, _ROWS = 1e-4, 7


def check_agreement(model: Any, form: Form, policy: Policy) -> None:
    """Compare the two on random inputs, in a batch and alone."""
    inputs = _examples(policy, form.takes_mask)
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(_reference(type(policy), policy.model, inputs))
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(expected)):
        raise MatineeError(
            "The policy's own actions are not finite on ordinary inputs, so it was not exported. "
            "If training diverged, export an earlier checkpoint."
        )
    run = runner(model)
    for rows in (_ROWS, 1):
        given, wanted = jax.tree.map(lambda x: x[:rows], (inputs, expected))  # noqa: B023
        outputs = form.read(run(form.feed(given)))
        if faults := list(_disagreements(policy, outputs, given.mask, *wanted)):
            raise MatineeError(
                f"The exported model differs from the policy in {' and '.join(faults)}, for a "
                f"batch of {rows}, so it was not written. An encoder that magnifies rounding "
                "errors can cause this; check=False (--no-check) writes the file regardless."
            )


@functools.partial(jax.jit, static_argnums=0)  # compiled once for all the checkpoints of a run
def _reference(kind: type[Policy], model: Model, inputs: Inputs) -> tuple[Any, ...]:
    """The least and the greatest acceptable action, the logits, and the next memory."""
    policy = kind(model)
    mask = inputs.mask[:, : policy.spec.mask_size]
    distribution, memory = policy.distribution(inputs.observation, mask, inputs.memory)
    mode = distribution.mode()
    # Before the bounds apply, so that their width and the rounding of whole numbers count in.
    slack = _TOLERANCE * jnp.maximum(1, jnp.abs(mode.continuous))
    edges = (mode._replace(continuous=mode.continuous + sign * slack) for sign in (-1, 1))
    low, high = (leaves(policy.layout.to_environment(edge)) for edge in edges)
    return low, high, distribution.logits, memory


def _disagreements(
    policy: Policy, outputs: Outputs, mask: Any, low: Any, high: Any, logits: Any, memory: Any
) -> Iterator[str]:
    layout, specs, rows = policy.layout, leaves(policy.spec.action), len(mask)
    ends = np.cumsum(layout.branches, dtype=int)
    branches = np.split(np.where(mask, logits, -np.inf), ends[:-1], axis=1)

    def is_chosen_well(path: str, action: np.ndarray, margin: float) -> bool:
        """Whether each option is legal and within `margin` of the best, so a near-tie may flip."""
        indices = action.astype(np.int64) - flat(specs[path], "start")
        for scores, index in zip(branches[layout.slices[path]], indices.T, strict=True):
            score = np.where(np.arange(scores.shape[1]) == index[:, None], scores, -np.inf).max(1)
            best = scores.max(1)
            if not np.all(best - score < margin * np.maximum(1, np.abs(best))):
                return False
        return True

    for path, action in outputs.action.items():
        leaf, drawn = specs[path], (outputs.sampled or outputs.action)[path]
        if isinstance(leaf, Category):
            agrees = is_chosen_well(path, action, _TOLERANCE) and is_chosen_well(
                path, drawn, np.inf
            )
        else:
            least, most = (edge[path].reshape(rows, -1) for edge in (low, high))
            rounding = 1e-6 * np.abs(most)
            is_near = (least - rounding <= action) & (action <= most + rounding)
            agrees = bool(is_near.all() and np.isfinite(drawn).all())
        if not agrees:
            yield f"the action {path!r}" if path else "the action"
    if policy.memory_size and not np.allclose(outputs.memory, memory, _TOLERANCE, _TOLERANCE):
        yield "the memory"


def _examples(policy: Policy, masked: bool) -> Inputs:
    """Observations like those of training, as far as the spec and the statistics tell."""
    random, model = np.random.default_rng(0), policy.model
    mean, std, gains = jax.device_get((model.statistics.mean, model.statistics.std, model.gains))

    def draw(path: str, leaf: Leaf) -> np.ndarray:
        shape = (_ROWS, *leaf.shape)
        if isinstance(leaf, Category):
            sizes, start = (flat(leaf, field).reshape(leaf.shape) for field in ("sizes", "start"))
            x = start + random.integers(sizes, size=shape)
        elif isinstance(leaf, Image):
            x = random.uniform(0, leaf.scale / np.max(gains.get(path, 1)), shape)
        elif isinstance(leaf, Entities):
            counts = np.linspace(leaf.shape[0], 0, _ROWS).round()[:, None, None]
            x = random.normal(size=shape) * (np.arange(leaf.shape[0])[:, None] < counts)
            x = x / gains.get(path, 1)
        else:
            x = mean.get(path, 0) + std.get(path, 1) * random.normal(size=shape)
            x = x.clip(*(flat(leaf, field).reshape(leaf.shape) for field in ("low", "high")))
        if np.dtype(leaf.dtype).kind != "f":
            x = x.round().astype(np.int64).astype(leaf.dtype)
        return x.astype(stored_dtype(leaf))

    branches = np.array(policy.layout.branches, int)
    mask = random.random((_ROWS, branches.sum())) < (0.6 if masked else 1)
    certain = branches.cumsum() - branches + random.integers(branches, size=(_ROWS, len(branches)))
    np.put_along_axis(mask, certain, True, axis=1)
    memory = random.uniform(-1, 1, (_ROWS, policy.memory_size)).astype(np.float32)
    return Inputs(map_leaves(draw, policy.spec.visible), mask, memory)
