"""Unity's own models pass the checker, and a copy that breaks any one rule does not."""

import copy
import re

import numpy as np
import pytest
from export_policies import ACTIONS, onnx, random_policy

from matinee.agents import PPO
from matinee.export import to_onnx, unity_faults
from matinee.utils.errors import MatineeError
from matinee.utils.specs import Category, Entities, EnvSpec, Image, Real

helper, to_tensor = onnx.helper, onnx.numpy_helper.from_array
BALL = ACTIONS["continuous"]
OWN_MODELS = {
    "3DBall": EnvSpec((Real(8),), BALL),
    "Visual3DBall": EnvSpec((Image((84, 84, 12)),), BALL),
    "deterContinuous2vis8vec2action_v2_0": EnvSpec((Real(8),), BALL),
    "deterDiscrete1obs3action_v2_0": EnvSpec((Real(20),), Category([3])),
    "PushBlockCollab": EnvSpec((Image((20, 20, 6)), Real(10)), Category([7])),
    "Sorter": EnvSpec((Entities((20, 23)), Real(10), Real(8)), Category([3, 3, 3])),
    "hybrid0vis8vec_2c_2_3d_v2_0": EnvSpec((Real(8),), (Real(2), Category([2, 3]))),
}
SPEC = EnvSpec((Real(3), Entities((4, 2)), Image((5, 6, 3))), ACTIONS["hybrid"])


def test_unitys_own_models(shared):
    paths = sorted((shared / "unity/data/models").glob("*.onnx"))
    assert OWN_MODELS.keys() < {path.stem for path in paths}
    for path in paths:
        faults = unity_faults(path, OWN_MODELS.get(path.stem, SPEC))
        if path.stem in OWN_MODELS:
            assert faults == [], path.name
        else:
            assert "version_number" in faults[0], path.name


def without(*names):
    def change(model):
        for ports in (model.graph.input, model.graph.output):
            for port in [port for port in ports if port.name in names]:
                ports.remove(port)

    return change


def setting(name, value, dtype=np.float32):
    def change(model):
        sources = [name, *(node.input[0] for node in model.graph.node if node.output[0] == name)]
        tensor = next(tensor for tensor in model.graph.initializer if tensor.name in sources)
        tensor.CopyFrom(to_tensor(np.array(value, dtype), tensor.name))

    return change


def declaring(name, shape, kind=onnx.TensorProto.FLOAT):
    def change(model):
        without(name)(model)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))

    return change


def following(name, op, *more, kind=onnx.TensorProto.FLOAT, **attributes):
    """The output `name` passes through one more operator."""

    def change(model):
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = ["before" if other == name else other for other in names]
        for tensor in model.graph.initializer:
            tensor.name = "before" if tensor.name == name else tensor.name
        model.graph.node.append(helper.make_node(op, ["before", *more], [name], **attributes))
        without(name)(model)
        model.graph.output.append(helper.make_tensor_value_info(name, kind, None))

    return change


def adding(op, *inputs, **attributes):
    def change(model):
        model.graph.initializer.append(to_tensor(np.int64([1, -1]), "target"))
        model.graph.node.append(helper.make_node(op, inputs or ["obs_0"], ["extra"], **attributes))

    return change


def mixing_rows(model):
    model.graph.node.append(helper.make_node("ReduceSum", ["recurrent_in"], ["total"], axes=[0]))
    following("recurrent_out", "Add", "total")(model)
    model.graph.value_info.append(helper.make_tensor_value_info("before", 1, ["batch", 1, 128]))


def outside(model):
    model.graph.initializer[-1].external_data.add(key="location", value="weights.bin")


def newer(model):
    model.opset_import[0].version = 17


SAMPLED = ("continuous_actions", "discrete_actions")
BROKEN = {
    "no version": (without("version_number"), "version_number is missing"),
    "no memory size": (without("memory_size"), "memory_size is missing"),
    "no actions": (
        without(*SAMPLED, *(f"deterministic_{x}" for x in SAMPLED)),
        "actions is missing",
    ),
    "only deterministic actions": (without(*SAMPLED), " continuous_actions is missing"),
    "no continuous size": (without("continuous_action_output_shape"), "output_shape is missing"),
    "no branch sizes": (without("discrete_action_output_shape"), "output_shape is missing"),
    "continuous size 0": (setting("continuous_action_output_shape", [0]), r"\[0.0\], but"),
    "version 4": (setting("version_number", [4]), "version_number is 4"),
    "version 2 with memory": (setting("version_number", [2]), "version_number is 2"),
    "memory size -1": (setting("memory_size", [-1]), "negative"),
    "no sensor": (without("obs_0"), "obs_0 is missing"),
    "no memory input": (without("recurrent_in"), "recurrent_in is missing"),
    "no masks": (without("action_masks"), "action_masks is missing"),
    "unknown input": (declaring("noise", ["batch", 2]), "nothing to feed to the input noise"),
    "vector width": (declaring("obs_0", ["batch", 99]), "obs_0 has the shape"),
    "previous action": (declaring("prev_action", ["batch", 5]), "prev_action has the shape"),
    "continuous size": (setting("continuous_action_output_shape", [3]), r"behaviour has \[2\]"),
    "branch sizes": (setting("discrete_action_output_shape", [[4, 1]]), r"\[4.0, 1.0\], but"),
    "summed branches": (setting("discrete_action_output_shape", [5]), r"not \[1, K\]"),
    "no memory output": (without("recurrent_out"), "recurrent_out is missing"),
    "integer constant": (setting("version_number", [3], np.int32), "only float32"),
    "computed constant": (following("memory_size", "Abs"), "memory_size is computed"),
    "float choices": (following("discrete_actions", "Cast", to=1), "is float32.*not int64"),
    "integer masks": (declaring("action_masks", ["batch", 5], 7), "action_masks is not float32"),
    "mask width": (declaring("action_masks", ["batch", 4]), "action_masks has the shape"),
    "flat memory": (declaring("recurrent_in", ["batch", 128]), "recurrent_in has the shape"),
    "flat memory output": (following("recurrent_out", "Flatten"), r"not float32\[3, 1, 128\]"),
    "action width": (following("continuous_actions", "Concat", "before", axis=1), r"\[3, 4\], not"),
    "fixed batch": (declaring("action_masks", [1, 5]), "None: batch"),
    "mixed rows": (mixing_rows, "depends on the others"),
    "cannot run": (following("continuous_actions", "Add", "action_masks"), "cannot run"),
    "external weights": (outside, "outside the file"),
    "opset": (newer, "opset is 17"),
    **{op: (adding(op), f"operator {op} ") for op in ("GRU", "Erf", "Shape", "Einsum", "Loop")},
    "computed target": (adding("Reshape", "obs_0", "obs_0"), "Reshape has computed"),
    "batch in the target": (adding("Reshape", "obs_0", "target"), "its only -1"),
    "computed kernel": (adding("Conv", "obs_0", "obs_0"), "Conv has computed"),
    "scaled Gemm": (adding("Gemm", *["obs_0"] * 3, alpha=2.0), "alpha=2"),
    "dilated pool": (adding("MaxPool", dilations=[1, 2]), "dilations"),
    "unknown attribute": (adding("Relu", slope=2.0), "Relu has slope=2"),
    "too few inputs": (adding("MatMul"), "MatMul lacks an input"),
    "Softmax of the batch": (adding("Softmax", axis=0), "not along the last axis"),
    "computed places": (adding("Gather", "obs_0", "obs_0"), "Gather does not pick fixed"),
    "1-D pool": (adding("MaxPool", kernel_shape=[2]), "MaxPool is not two-dimensional"),
    "unstudied operator": (adding("GlobalMaxPool"), "GlobalMaxPool is not known"),
    "Softmax axis": (adding("Softmax"), "does not state its axis"),
}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    policy = random_policy(PPO(hidden=(), encoder_width=4, memory="gru", memory_size=128), SPEC)
    path = tmp_path_factory.mktemp("checker") / "policy.onnx"
    return onnx.load(to_onnx(policy, path, unity=True, engine="sentis", check=False))


@pytest.fixture(scope="module", params=["ours", "Unity's"])
def sound(request):
    if request.param == "ours":
        model, spec = request.getfixturevalue("ours"), SPEC
    else:
        name, folder = "hybrid0vis8vec_2c_2_3d_v2_0", request.getfixturevalue("shared")
        model, spec = onnx.load(folder / f"unity/data/models/{name}.onnx"), OWN_MODELS[name]
    assert unity_faults(model, spec) == []
    return model, spec


def faults_after(change, model, spec, **options):
    model = copy.deepcopy(model)
    change(model)
    return " ".join(unity_faults(model, spec, **options))


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_copy_is_rejected(sound, rule):
    change, message = BROKEN[rule]
    assert re.search(message, faults_after(change, *sound))


def test_sentis_is_not_held_to_barracudas_limits(ours):
    for change in (
        adding("GlobalMaxPool", "obs_2"),
        adding("MaxPool", "obs_2", kernel_shape=[1, 2]),
    ):
        assert "Pool" in faults_after(change, ours, SPEC, engine="barracuda")
        assert faults_after(change, ours, SPEC, engine="sentis") == ""


def test_sensor_axes_must_match(ours):
    assert "obs_1 has the shape" in faults_after(declaring("obs_1", ["batch", 2, 4]), ours, SPEC)
    assert "obs_2 has the shape" in faults_after(declaring("obs_2", ["batch", 5, 6, 3]), ours, SPEC)


def test_twins_are_needed_for_deterministic_inference_only(ours):
    change = without("deterministic_discrete_actions")
    assert faults_after(change, ours, SPEC) == ""
    assert "discrete_actions is missing" in faults_after(change, ours, SPEC, deterministic=True)


def test_actions_that_the_behaviour_lacks_are_rejected(ours):
    spec = EnvSpec(SPEC.observation, Category([3, 2]))
    assert unity_faults(ours, spec) == [
        "The model has continuous actions, but the behaviour has none."
    ]


def test_an_unreadable_file_is_explained(tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    for name in ("text.onnx", "missing.onnx"):
        with pytest.raises(MatineeError, match="cannot be read as an ONNX file"):
            unity_faults(tmp_path / name, SPEC)
