"""Files of settings, as people save them and as runs store them."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from matinee import MatineeError
from matinee.agents.ppo.settings import PPOSettings
from matinee.training.settings import RunSettings
from matinee.utils.settings import hints
from matinee.utils.yaml_files import as_yaml, read_user_yaml, read_yaml

HINTS = hints(RunSettings) | hints(PPOSettings)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("yaml") / "c.yaml"

    def save(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return path

    return save


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        *((word, False) for word in ("no", "No", "NO", "off", "False", "false\t# dry")),
        *((word, True) for word in ("yes", "On", "TRUE")),
        *((word, None) for word in ("None", "none", "null", "~", "")),
        *((word, "no") for word in ("'no'", '"no"', "\u201cno\u201d", "!!str no")),
        *((word, word) for word in ("y", "4x4", "1M", "1:30", "2027-01-02", "a, b", "nothing")),
        *(("1_000", 1000), ("010", 10), ("0x10", 16), ("1e6", 1e6), ("5.0e5", 5e5)),
        *(("\u22121", -1), ("-inf", float("-inf")), ("(3, 4)", [3, 4])),
        ("{on: off, 3: [None, 'None']}", {"on": False, 3: [None, "None"]}),
    ],
)
def test_an_untyped_value_is_what_the_person_meant(saved, typed, expected):
    content = read_user_yaml(saved(f"env_args:\n  x: {typed}\n"), HINTS)
    assert repr(content) == repr({"env_args": {"x": expected}})


def test_a_setting_decides_what_its_word_means(saved):
    text = "out: 007\nlayer-norm: None\nmemory: none\nimages: {0: no}\nprivileged: [on, 1.10]\n"
    assert read_user_yaml(saved(text + "steps: 1.5M\nhidden: 64\ngamma: 0,9"), HINTS) == {
        "out": "007",
        "layer_norm": "none",
        "memory": None,
        "images": {"0": "no"},
        "privileged": ["on", "1.10"],
        "steps": 1_500_000,
        "hidden": [64],
        "gamma": 0.9,
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        "seed: 1\r\nenv_args:\r\n  name: é\r\n",
        "---\nseed:\t1\t\nenv_args:\n\xa0\xa0name:\xa0é\n---\n",
        "```yaml\nseed: 1\nenv_args:\n\tname: é\n```",
        '{"seed":1, "env_args": {"name": "é"}}',
        "seed: 1\nseed: 1\nenv_args: {<<: [{name: é}, {name: other}]}",
    ],
)
def test_the_way_of_saving_changes_nothing(saved, text, encoding):
    assert read_user_yaml(saved(text, encoding), HINTS) == {"seed": 1, "env_args": {"name": "é"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nsteps:5\ngamma: 1", "line 2. Write `key: value`"),
        ("steps:5\ngamma: 1", "line 1. Write `key: value`"),
        ("steps = 5", "a colon and a space"),
        ("env_args: {g:9}", "'g:9' has no value"),
        ("env_args:\n  wind:\n    on:false", "line 3: 'on:false' is no key"),
        ("env_args:\n  f: 1\n\tg: 9", "line 3. Indent with spaces"),
        ("seed: 1\nseed: 2", "line 2 has the duplicate key 'seed'"),
        ("num_envs: 1\nnum-envs: 2", "duplicate key 'num_envs'"),
        ("seed: 1\n---\nseed: 2", "several documents"),
        ("env: \u201cCartPole-v1", "curly quote"),
        (r'out: "C:\Users"', "single quotes"),
        (r'out: "C:\new"', "single quotes"),
        ("seeds: 3e9", "seeds cannot be 3000000000"),
        ("a: [" + "1," * 20_000 + "]", "more than 20,000 keys"),
        ("hidden: [1,024]", "a comma parts its items"),
        *(
            (f"env_args:\n  x: {value}", "env_args.x cannot be .* write one value")
            for value in ("9,81", "1,000", "false,", "no;", "off#dry")
        ),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_in_doubt_is_refused_with_its_cause(saved, text, message):
    with pytest.raises(MatineeError, match=message):
        read_user_yaml(saved(text), HINTS)


def test_a_stored_word_without_quotes_is_text(saved):
    stored = read_yaml(saved("env_args: {a: no, b: None, c: false}"))
    assert stored == {"env_args": {"a": "no", "b": "None", "c": False}}


LOOKALIKES = "no|None|1M|1e3|007|0,5|(1, 2)|1:30|<<|=|~||inf|a:1|a:\xa0b|\u201ca\u201d|a\tb|0o7"
TEXT = st.sampled_from(LOOKALIKES.split("|")) | st.text() | st.text("01e._-:, #\n'\"anoy")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT | st.integers(), inner),
    max_leaves=8,
)


@given(VALUES)
@example({"a:1": ""})
@example({word: word for word in LOOKALIKES.split("|")})
def test_both_readers_give_back_what_was_written(saved, value):
    content = {"env_args": {"x": value}}
    path = saved(as_yaml(content))
    assert repr(read_yaml(path)) == repr(read_user_yaml(path, HINTS)) == repr(content)


def chain(first, link, length):
    links = (f"a{n + 1}: &a{n + 1} " + link.replace("@", f"*a{n}") for n in range(length))
    return "\n".join([f"a0: &a0 {first}", *links])


@pytest.mark.parametrize("read", [read_yaml, lambda path: read_user_yaml(path, HINTS)])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 500 + "]" * 500, "nested more than 64"),
        ("".join(" " * n + "a:\n" for n in range(500)), "nested more than 64"),
        (chain("[1]", "[@]", 100), "nested more than 64"),
        ("a: &a [*a]", "within its own anchor"),
        ("a: &a 1\nb: &a {<<: *a}", "within its own anchor"),
        (chain("[1]", "[@, @, @, @, @, @, @, @, @]", 12), "aliases .* more than 100,000"),
        (chain("{k: 1}", "{<<: [@, @, @, @, @, @, @, @, @]}", 12), "aliases .* more than 100,000"),
        ("a: !" + "x" * 5000 + " 1", "not valid YAML"),
    ],
    ids=range(8),
)
def test_limits_hold_with_aliases_followed(saved, read, text, message):
    with pytest.raises(MatineeError, match=message) as error:
        read(saved(text))
    assert len(str(error.value)) < 500


def test_a_huge_file_is_not_read(tmp_path):
    with (path := tmp_path / "huge.yaml").open("wb") as file:
        file.truncate(2**25)
    with pytest.raises(MatineeError, match="larger than the 256 KiB"):
        read_user_yaml(path, HINTS)
    with pytest.raises(MatineeError, match="larger than the 16,384 KiB"):
        read_yaml(path)
