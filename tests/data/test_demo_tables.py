"""CSV and JSON Lines as people save them: the clean file's episodes, or a message with a place."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from demo_files import assert_episodes, episodes, json_lines, table, text_of
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import quickstudy as qs
from quickstudy.core.masks import masked
from quickstudy.core.spaces import describe_space
from quickstudy.extras.demos.fitting import fitted_steps
from quickstudy.extras.demos.reading import read_demonstrations, read_in_sequence

EXPECTED = episodes()
CLEAN = table(EXPECTED)
NAMES, *ROWS = CLEAN


def read(content, **columns):
    Path("demos").write_bytes(content if isinstance(content, bytes) else content.encode())
    return qs.read_episodes("demos", columns=columns)


def each_cell(change, rows=CLEAN):
    return [rows[0], *([change(cell) for cell in row] for row in rows[1:])]


def with_cell(line, column, text, rows=CLEAN):
    rows = [list(row) for row in rows]
    rows[line - 1][rows[0].index(column)] = text
    return rows


def with_vectors(write):
    rows = ([row[0], write(row[1:12]), write(row[12:14]), *row[14:]] for row in ROWS)
    return [["episode", "obs", "action", "reward", "done"], *rows]


def with_clock():
    steps = [step for each in EXPECTED for step in range(len(each.actions))]
    return [[*NAMES, "step"], *([*row, str(step)] for row, step in zip(ROWS, steps, strict=True))]


COMMAS = each_cell(lambda x: x.replace(".", ","))
CLOCKED = with_clock()
SAVED_AS = {
    "clean": text_of(CLEAN),
    "tabs": text_of(CLEAN, "\t"),
    "semicolons and decimal commas": text_of(COMMAS, ";"),
    "quoted decimal commas": text_of(COMMAS),
    "byte-order mark": text_of(CLEAN).encode("utf-8-sig"),
    "utf-16": text_of(CLEAN, "\t", "\r\n").encode("utf-16"),
    "latin-1": text_of([[*NAMES, "é"], *([f"é{x[0]}", *x[1:], "ü"] for x in ROWS)]).encode(
        "latin-1"
    ),
    "old mac": text_of(CLEAN, ending="\r"),
    "title": "sep=;\nActions, états; run 3\n\n" + text_of(CLEAN, ";"),
    "blank rows": text_of([NAMES, [], *ROWS[:2], [""] * 16, [" "], ["", ""], *ROWS[2:], [""] * 16]),
    "numpy's header": "# " + text_of(CLEAN) + "# end\n",
    "upper case": text_of([[f" {x.upper().replace('_', ' ')} " for x in NAMES], *ROWS]),
    "padded": text_of(each_cell(lambda x: f" {x} ")),
    "index column": text_of([["", *NAMES], *([str(i), *x] for i, x in enumerate(ROWS))]),
    "trailing delimiter": text_of([NAMES, *([*row, ""] for row in ROWS)]),
    "columns sorted as text": text_of(list(zip(*sorted(zip(*CLEAN, strict=True)), strict=True))),
    "True and False": text_of([NAMES[1:], *([*x[1:-1], str(x[-1] == "1")] for x in ROWS)]),
    "minus signs": text_of(each_cell(lambda x: x.replace("-", "−"))),
    "lists": text_of(with_vectors(lambda x: f"[{', '.join(x)}]")),
    "bare lists": text_of(with_vectors(",".join), ";"),
    "numpy's print": text_of(with_vectors(lambda x: str(np.array(x, float)))),
    "numpy's repr": text_of(with_vectors(lambda x: repr(np.array(x, "f4")))),
    "numpy's scalars": text_of(with_vectors(lambda x: str(list(np.array(x, "f4"))))),
    "interleaved": text_of([CLOCKED[0], *sorted(CLOCKED[1:], key=lambda x: x[-1])]),
    "steps reversed": text_of([CLOCKED[0], *sorted(CLOCKED[:0:-1], key=lambda x: x[0])]),
    "only a clock": text_of([[*row[1:-2], row[-1]] for row in CLOCKED]),
    "a title of usual names": "State, action log\nEpisodes, 3\n" + text_of(CLEAN),
    "the same above semicolons": "State, action log\n" + text_of(COMMAS, ";"),
    "a title with numbers": "State 1, state 3, action\n" + text_of(CLEAN),
    "units": text_of([NAMES, ["-", *["m/s"] * 11, "N", "N", "", ""], *ROWS]),
    "joined": text_of([NAMES, *ROWS[:3], NAMES, *ROWS[3:]]),
    "a row commented out": text_of([NAMES, ROWS[0], ["# 0", *ROWS[0][1:]], *ROWS[1:]]),
    "footnote": text_of(CLEAN) + "\nLogged on bench 2\n",
    "a fence": f"```csv\n{text_of(CLEAN)}```\n",
    "ids used twice": text_of([NAMES, *([x[0].replace("2", "1"), *x[1:]] for x in ROWS)]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_saved_table_reads_like_the_clean_one(form):
    assert_episodes(read(SAVED_AS[form]), EXPECTED, last=False)


REFUSED = {
    "blank": (text_of(with_cell(4, "obs_2", "")), "line 4, column 'obs_2' is blank or NaN"),
    "nan": (
        "T\n\n" + text_of(with_cell(3, "reward", "NaN")),
        "line 5, column 'reward' is blank or NaN",
    ),
    "inf": (text_of(with_cell(3, "action_1", "-inf")), "line 3, column 'action_1' is infinite"),
    "unit": (text_of(with_cell(5, "obs_0", "3 kg")), "line 5, column 'obs_0' is '3 kg'"),
    "date": (
        text_of([NAMES, *([x[0], "2026-01-02", *x[2:]] for x in ROWS)]),
        "line 2, column 'obs_0'",
    ),
    "thousands": (text_of(with_cell(2, "reward", "1,250")), "line 2, column 'reward' is '1,250'"),
    "both marks": (
        text_of(with_cell(6, "reward", "1.250,5", COMMAS), ";"),
        "line 6, column 'reward'",
    ),
    "spaced": (text_of(with_cell(2, "obs_0", "1 250")), "line 2, column 'obs_0' is '1 250'"),
    "pair or fraction": ('obs,action,done\n"1,5",1,1\n', "line 2, column 'obs' is '1,5'"),
    "flag": (text_of(with_cell(3, "done", "2")), "line 3, column 'done' is 2"),
    "no id": (text_of(with_cell(3, "episode", "")), "line 3, column 'episode' is blank"),
    "elided": (
        text_of(with_vectors(lambda x: "[1. 2. ... 3.]")),
        "line 2, column 'action'.*left out",
    ),
    "ragged": (text_of(with_cell(3, "obs", "[1, 2]", with_vectors(" ".join))), "line 3.*width 2"),
    "truncated": (text_of(CLEAN)[:-30], "line 10 has .* cells.*truncated"),
    "bare commas": (text_of(COMMAS, ";").replace(";", ","), "line 2 has .* cells"),
    "no action": ("obs,action,episode\n1,,0\n2,1,0\n", "line 2, column 'action' is blank"),
    "newest first": (text_of([[*x[1:-2], x[-1]] for x in [CLOCKED[0], *CLOCKED[:0:-1]]]), "Sort"),
    "gap": (text_of([x[:3] + x[4:] for x in CLEAN]), "have a gap"),
    "twice": (text_of([[*x, x[-2]] for x in CLEAN]), "two columns called 'reward'"),
    "own names": ("x;v;force\n1;2;3\n", "no observations.*'x', 'v', 'force'.*--columns"),
    "headless": (text_of(ROWS), "no header"),
    "header only": (text_of([NAMES]), "no steps"),
    "monitor": ('#{"t_start": 1.5, "env_id": "X"}\nr,l,t\n20,20,0.1\n', "monitor log"),
    "bracketed fraction": ("obs;action;reward\n[0,5];1;0,25\n", "line 2.*decimal mark"),
    "padded fraction": ("obs;action\n[0,05];1\n", "line 2.*decimal mark"),
    "open bracket": ("obs,action\n[1 2],1\n[1 2,1\n", "line 3.*brackets do not match"),
    "wrong bracket": ("obs,action\n[1 2),1\n", "line 2.*brackets do not match"),
    "titled own names": ("State, action log\nx,v,force\n1,2,3\n", "no observations.*'force'"),
    "words": ("obs,action\n1,2\nm,kg\n1,2\n", "line 3, column 'action' is 'kg'"),
    "a total": ("episode,obs,action\n0,1,2\n0,1,2\nTotal,2,4\n", "line 4 begins with 'Total'"),
    "thousands or fraction": ("obs;action\n0,5;12.000\n", "line 2.*does not settle"),
    "open quote": ('obs,action,note\n1,2,"a\n3,4,b\n', "line 2 opens a quote"),
    "cut character": ("obs,action,a\n1,2,ä\n1,2,ö\n1,2,ü".encode()[:-1], "is damaged"),
    "a second header": ("obs,action,t\n?,1,0\nobs,action,t\n1,1,0\n", "line 2.*not a number"),
    "json of both kinds": (
        json_lines([{"obs": [1, 2], "action": x, "reward": x} for x in (1, [1, 2])]),
        "line 2 looks like a whole episode, and line 1 like one step",
    ),
    "json below a comment": ('# note\n{"obs": 1, "action": 1}\n{"obs"\n', "line 3.*not JSON"),
    "json comma": ('{"obs": 1, "action": 1,}\n', "line 1, column .* Mend that line"),
    "json cut": (json_lines([{"obs": [1], "action": 1}] * 3)[:-5], "line 3, column .* truncated"),
    "json text": (
        json_lines([{"obs": [1], "action": x} for x in (1, "2")]),
        "line 2, key 'action'",
    ),
    "json width": (json_lines([{"obs": x, "action": 1, "t": 0} for x in ([1], [1, 2])]), "line 2"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_refusal_names_the_place(form):
    with pytest.raises(qs.InputError, match=f"demos.*{REFUSED[form][1]}"):
        read(REFUSED[form][0])


def test_columns_give_a_users_own_names_in_their_order():
    text = "Run;Speed, m/s;q10;q2;Force;Score\nb;1;2;3;4;5\nb;6;7;8;;\na;9;8;7;6;5\n"
    columns = {"obs": ["q*", "Speed, m/s"], "action": "force", "reward": "score", "episode": "run"}
    first, second = read(text, **columns)
    assert first.observations.tolist() == [[3, 2, 1], [8, 7, 6]] and first.actions.tolist() == [4]
    assert second.observations.tolist() == [[7, 8, 9]] and second.rewards.tolist() == [5]


def test_a_header_may_name_columns_by_numbers():
    (episode,) = read("0,1,action,done\n5,6,7,1\n", obs="0,1")
    assert episode.observations.tolist() == [[5, 6]]


def test_an_unmarked_table_is_one_episode_with_a_warning():
    with pytest.warns(qs.QuickstudyWarning, match="read as one"):
        (episode,) = read("obs,action,action_prob\n1,0,0.5\n2,1,0.5\n")
    assert episode.actions.tolist() == [0, 1] and episode.rewards is None


@pytest.mark.filterwarnings("ignore:Nothing in")
def test_a_folder_is_read_in_natural_order():
    Path("all").mkdir()
    Path("all/._run.csv").write_bytes(b"\0")
    for number, episode in zip((2, 9, 10), EXPECTED, strict=True):
        Path(f"all/run{number}.CSV").write_text(text_of([x[1:-1] for x in table([episode])]))
    assert_episodes(qs.read_episodes("all"), EXPECTED, last=False)
    Path("all/run11.csv").write_text(text_of(table(episodes(width=2))))
    with pytest.raises(qs.InputError, match=r"run11\.csv has observations"):
        qs.read_episodes("all")


def test_json_lines_of_steps_episodes_and_rllib_batches():
    whole = [{"Obs": x.observations, "acts": x.actions, "rews": x.rewards} for x in EXPECTED]
    assert_episodes(read(json_lines(whole)), EXPECTED)
    assert_episodes(read(json.dumps(whole, default=np.ndarray.tolist, indent=1)), EXPECTED)
    steps = [
        {"obs": x.observations[t], "new_obs": x.observations[t + 1], "actions": x.actions[t]}
        | {"rewards": x.rewards[t], "eps_id": 2**62 + number}
        for number, x in enumerate(EXPECTED)
        for t in range(len(x.actions))
    ]
    assert_episodes(read(json_lines(steps)), EXPECTED)
    batches = [
        {"type": "SampleBatch", **{key: [x[key] for x in part] for key in steps[0]}}
        for part in (steps[:4], steps[4:])
    ]
    assert_episodes(read(json_lines(batches)), EXPECTED)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_lines_in_any_encoding(encoding):
    line = '{"obs": [1], "Größe": 2, "note": "café", "done": true}\n'
    found = read((line * 2).encode(encoding), action="Größe")
    assert [each.actions.tolist() for each in found] == [[2], [2]]


WARNED = {
    "blank time": ("time,obs,action\n0,1,1\n,2,1\n0,3,1\n", "line 4, column 'time'", [[1, 2, 3]]),
    "dates": ("time,obs,action\n10:00,1,1\n10:01,2,1\n", "read as one", [[1, 2]]),
    "only env": ("env_id,obs,action\n0,1,1\n1,2,1\n0,3,1\n", "read as one", [[1, 3], [2]]),
    "t reorders": ("ep,t,obs,action\n0,9,1,1\n0,8,2,1\n", "'t' is taken for a clock", [[2, 1]]),
    "t splits": ("ep,t,obs,action\n0,9,1,1\n0,8,2,1\n0,9,3,1\n", "same label", [[1], [2, 3]]),
    "stray obs": ("obs_0,obs_speed,action\n1,2,1\n", "'obs_speed' is not read", [[1]]),
    "stray action": ("obs,action_0,action_grip\n1,2,1\n", "'action_grip' is not read", [[1]]),
    "json across environments": (
        json_lines([{"obs": [1, 2], "action": [0, 0], "reward": [0, 0], "done": [0, 0]}] * 2),
        "across environments",
        [[1, 2], [1, 2]],
    ),
}


@pytest.mark.parametrize("form", WARNED)
def test_a_guess_comes_with_a_warning(form, recwarn):
    text, message, observations = WARNED[form]
    assert [each.observations.tolist() for each in read(text)] == observations
    assert any(message in str(each.message) for each in recwarn)


NEWEST_FIRST = "ep,time,obs,action\n0,10:00,1,1\n0,9:59,2,1\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "role", "observations"),
    [
        (NEWEST_FIRST, "step", [[1, 2]]),
        (WARNED["t reorders"][0], "step", [[1, 2]]),
        (WARNED["t splits"][0], "step", [[1, 2, 3]]),
        (WARNED["json across environments"][0], "episode", [[1, 2], [1, 2]]),
        ("obs,action\n1,0\n2,0\n3,0\n", "episode", [[1, 2, 3]]),
    ],
)
def test_adapting_refuses_a_guess_at_the_sequence_until_it_is_settled(text, role, observations):
    Path("demos").write_text(text)
    with pytest.raises(qs.InputError, match=f"which step follows which.*--columns {role}=none"):
        read_in_sequence("demos", None, horizon=2)
    found = read_in_sequence("demos", {role: "none"}, horizon=2)
    assert [each.observations.tolist() for each in found.episodes] == observations


def test_adapting_takes_a_short_unmarked_log_whose_times_rise():
    Path("demos").write_text("time,obs,action\n9:59,1,1\n10:00,2,1\n")
    with pytest.warns(qs.QuickstudyWarning, match="read as one"):
        (episode,) = read_in_sequence("demos", None, horizon=2).episodes
    assert episode.observations.tolist() == [1, 2]


def test_actions_in_other_units_are_refused_and_a_policys_noise_is_clipped():
    def fitted(actions):
        Path("demos").write_text("ep,obs,action\n" + "".join(f"0,0,{x}\n" for x in actions))
        valve = describe_space(spaces.Box(0, 1, (1,)))
        return fitted_steps(read_demonstrations("demos"), valve, valve).action.ravel().tolist()

    with pytest.warns(qs.QuickstudyWarning, match="25.0% of demos's actions lie outside"):
        assert fitted([0.5, 1.2, 0, 1]) == [0, 1, -1, 1]
    for percent in ([40, 55, 60, 0], [0, 0, 0, 100], [1.1, 1.2, 1.1, 1]):
        with pytest.raises(qs.InputError, match="Convert them to the environment's units"):
            fitted(percent)


def test_an_action_that_its_own_mask_forbids_is_refused():
    Path("demos").write_text("ep,obs,action\n0,5 1 0,0\n0,5 0 1,1\n1,5 1 1,0\n1,5 0 1,0\n")
    action = describe_space(spaces.Discrete(2))
    observation = masked(describe_space(spaces.Box(0, 9, (1,))), action)
    with pytest.raises(qs.InputError, match="episode 1, step 1: the action is forbidden"):
        fitted_steps(read_demonstrations("demos"), observation, action)


@pytest.mark.filterwarnings("error")
def test_a_clock_that_is_named_is_trusted_and_a_last_observation_needs_no_time():
    (episode,) = read(WARNED["t reorders"][0], step="t")
    assert episode.observations.tolist() == [2, 1]
    with pytest.raises(qs.InputError, match="line 3, column 'time' is blank"):
        read(WARNED["blank time"][0], step="time")
    found = read("step,obs,action,action_prob\n0,1,1,1\n,2,,\n0,3,1,1\n1,4,1,1\n,5,,\n")
    assert [each.observations.tolist() for each in found] == [[1, 2], [3, 4, 5]]


def test_interleaved_members_keep_the_files_order_or_go_by_name():
    text = "obs_x1,obs_y1,obs_x2,obs_y2,action\n1,2,3,4,0\n"
    assert read(text, obs="obs_*")[0].observations.tolist() == [[1, 2, 3, 4]]
    pair, action = spaces.Box(0, 9, (2,)), describe_space(spaces.Discrete(2))
    for space, expected in (
        (spaces.Box(0, 9, (4,)), [1, 2, 3, 4]),
        (spaces.Dict(x=pair, y=pair), [1, 3, 2, 4]),
    ):
        steps = fitted_steps(read_demonstrations("demos"), describe_space(space), action)
        assert steps.obs.tolist() == [expected]


def test_a_folders_columns_are_matched_by_name():
    Path("a.csv").write_text("obs_x,obs_v,action_steer,action_gas\n1,2,3,4\n")
    Path("b.csv").write_text("obs_v,obs_x,Action_Gas,Action_Steer\n2,1,4,3\n")
    for each in qs.read_episodes(".", columns={"obs": "obs_*"}):
        assert (each.observations.tolist(), each.actions.tolist()) == ([[1, 2]], [[3, 4]])
    assert qs.read_episodes(".")[1].actions.tolist() == [[3, 4]]
    Path("b.csv").write_text("obs_x,obs_v,action_brake,action_steer\n1,2,3,4\n")
    with pytest.raises(qs.InputError, match=r"'action_brake'.*cannot be matched"):
        qs.read_episodes(".")


@pytest.mark.parametrize("names", [[], "", [3], None])
def test_a_role_needs_names(names):
    with pytest.raises(qs.InputError, match="--columns obs needs one or more names"):
        read(text_of(CLEAN), obs=names)


@pytest.mark.filterwarnings("error")
def test_json_lines_are_judged_by_all_their_records():
    expected = episodes((1, 3))
    whole = [
        {"obs": x.observations[:-1], "action": x.actions, "reward": x.rewards}
        | {"terminated": x.terminated}
        for x in expected
    ]
    for form in ("{}", "# note\n{}", "// note\r\n\r\n{}", "```json\n{}```\n"):
        assert_episodes(read(form.format(json_lines(whole))), expected, last=False, endings=True)
    wrapped = [{"obs": [t, 9], "action": [t], "reward": [t], "done": [t == 1]} for t in range(2)]
    (episode,) = read(json_lines(wrapped))
    assert episode.observations.tolist() == [[0, 9], [1, 9]] and episode.rewards.tolist() == [0, 1]


@given(
    st.lists(st.integers(2, 4), min_size=1, max_size=4),
    st.integers(2, 12),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "A title\n", "obs, and more\n\n"]),
)
def test_any_mix_of_forms_round_trips(lengths, width, delimiter, mark, encoding, ending, title):
    expected = episodes(lengths, width)
    rows = each_cell(lambda x: x.replace(".", mark), table(expected))
    content = (title + text_of(rows, delimiter, ending)).encode(encoding)
    assert_episodes(read(content), expected, last=False)


@pytest.mark.filterwarnings("ignore::quickstudy.QuickstudyWarning")
@settings(max_examples=300)
@given(st.sampled_from(["clean", "numpy's print", "utf-16", "interleaved", "json"]), st.data())
def test_damaged_text_is_read_or_refused_and_never_crashes(form, data):
    steps = [{"obs": [1, 2], "action": [1], "reward": 1, "done": True}] * 2
    content = SAVED_AS.get(form) or json_lines(steps)
    content = content if isinstance(content, bytes) else content.encode()
    start, length = (
        data.draw(st.integers(0, len(content))),
        data.draw(st.sampled_from([0, 1, 9, 999])),
    )
    inserted = data.draw(
        st.sampled_from([b"", b'"', b",", b"\n", b"\xff", b"[", b"e", b"{}", b"9"])
    )
    with contextlib.suppress(qs.InputError):
        for episode in read(content[:start] + inserted + content[start + length :]):
            assert len(episode.actions) and np.isfinite(episode.actions).all()
