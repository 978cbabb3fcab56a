"""`megapar schedule` as its users meet it."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from megapar import Costs, Schedule
from megapar.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGE = (ROOT / "docs" / "drawing.md").read_text()
NAMES = ["gpipe", "1f1b", "interleaved", "zero-bubble", "zbv", "dualpipev", "forward-only", "auto"]
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line, fails=False):
        try:
            status = main(["schedule", *shlex.split(line)])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        assert not (out if fails else err)
        return err if fails else out

    return run


def rows(picture):
    return re.findall(r"^ *\d+ \|(.*)\| \S+$", picture, re.MULTILINE)


def test_1f1b_as_drawn_by_hand(command):
    assert command("1f1b --pp 2 --microbatches 3 --width 50").splitlines()[:3] == [
        "1f1b: makespan 12, bubble 25.0%, peak memory 2",
        "0 |F0-F1-......B0----F2-B1----...B2----| 2",
        "1 |...F0-B0----F1-B1----F2-B2----......| 1",
    ]


@pytest.mark.parametrize("name", NAMES)
def test_with_room_every_pass_is_named_in_order(command, name):
    costs, chunks = Costs(b=1.5, comm=0.25), 2 if name == "interleaved" else None
    schedule = Schedule.search(3, 11, costs) if name == "auto" else Schedule(name, 3, 11, chunks)
    picture = command(f"{name} --ranks 3 --microbatches 11 --b 1.5 --comm 0.25 --width 999")
    found = [
        [f"{kind.upper()}{int(kind.islower())}.{n}" for kind, n in re.findall(r"(\w)(\d+)", row)]
        for row in rows(picture)
    ]
    assert found == [schedule.order(rank) for rank in range(3)]
    idle = "".join(rows(picture)).count(".") / len("".join(rows(picture)))
    assert idle == pytest.approx(float(re.search(r"bubble (\S+)%", picture)[1]) / 100, abs=0.01)


@pytest.mark.parametrize(
    "line",
    [
        "",
        "--ranks 1 --microbatches 1",
        "--ranks 12 --microbatches 200 --comm 0.3 --mem-f 123456.7",
        "interleaved --chunks 5 --f 1e-200 --b 1e90",
        "zbv --f 0 --b 0 --w 0",
        "zero-bubble --f 1e-320 --b 0 --w 0",
    ],
)
def test_any_picture_fits_the_terminal_and_is_valid_svg(command, monkeypatch, line):
    for columns in 32, 79, 133:
        monkeypatch.setenv("COLUMNS", str(columns))
        picture = command(line)
        assert rows(picture)
        assert picture.isascii()
        assert max(map(len, picture.splitlines())) <= columns
    root = ElementTree.fromstring(command(f"{line} --svg -"))
    for box in root.findall(f"{SVG}rect[@x]"):
        assert 0 < float(box.get("x")) <= float(box.get("x")) + float(box.get("width")) < 900


def test_colour_is_for_terminals_and_adds_no_meaning(command, monkeypatch):
    plain, colored = command("zbv --width 200"), command("zbv --width 200 --color always")
    assert "\x1b" not in plain
    assert rows(re.sub("\x1b.*?m", "", colored)) == [row.replace("-", " ") for row in rows(plain)]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for value, expected in ("", colored), ("1", plain):
        monkeypatch.setenv("NO_COLOR", value)
        assert command("zbv --width 200") == expected


def test_the_boxes_of_a_picture_are_to_scale(command):
    said = command("gpipe --ranks 2 --microbatches 1 --comm 1 --svg out.svg --width 956")
    assert said == "gpipe: makespan 8, bubble 62.5%, peak memory 1\n"
    boxes = ElementTree.parse("out.svg").findall(f"{SVG}rect[@x]")[:6]
    spans = [
        ((float(box.get("x")) - 72) / 100, round(float(box.get("width")) / 100)) for box in boxes
    ]
    assert spans == [(0, 8), (0, 1), (6, 2), (0, 8), (2, 1), (3, 2)]


def test_auto_uses_the_memory_that_it_is_given(command):
    def figures(line):
        return [
            float(x) for x in re.search(r"makespan (\S+),.* memory (\S+)", command(line)).groups()
        ]

    (slow, little), (fast, much) = (
        figures("auto --memory-limit 2"),
        figures("auto --memory-limit 8"),
    )
    assert fast < slow
    assert little <= 2 < much <= 8
    assert "2 chunks in a V" in command("auto --chunks 2")


def test_a_file_of_ones_own(command):
    Path("mine.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    both = [re.findall(r"\w\d", row) for row in rows(command("1f1b --file mine.yaml"))]
    assert [both[1], both[3]] == [["F0", "B0", "F1", "B1"], ["F0", "F1", "B1", "B0"]]

    orders = [Schedule("zbv", 4, 8).order(rank) for rank in range(4)]
    Path("v.json").write_text(json.dumps({"orders": orders, "placement": "v"}))
    assert command("--file v.json").replace("custom", "zbv") == command("zbv")
    assert "would overwrite" in command("--file v.json --svg ./v.json", fails=True)
    assert "--ranks does not apply" in command("--file v.json --ranks 3", fails=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("orders: [F0.0 B0.0 F0.1 B0.1, F0.1 F0.0 B0.0 B0.1]", "F0.1"),
        ("orders: [F0.0 B0.x]", r"orders\[0\]\[1\]='B0.x'"),
        ("orders: F0.0 B0.0", "must be a list"),
        ("order: [F0.0]", "Did you mean 'orders'"),
        ("orders: [F0.0]\nplacement: [v]", "'loop' or 'v'"),
        ("orders: [[F0.0", "neither YAML nor JSON"),
        ("", "found none"),
    ],
)
def test_a_bad_file_is_named(command, content, message):
    Path("bad.yaml").write_text(content)
    error = command("--file bad.yaml", fails=True)
    assert re.search(f"--file bad.yaml[:,] .*{message}", error, re.S)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("zerobubble", "Did you mean 'zero-bubble'"),
        ("--ranks 0", "at least 1"),
        ("--ranks 99999999999999999999", "64 bits"),
        ("1f1b --chunks 2", "--chunks does not apply to 1f1b.*takes it: .*interleaved"),
        ("zbv --group-size 2", "--group-size does not apply"),
        ("1f1b --memory-limit 4", "takes it: auto"),
        ("auto --memory-limit 0.5", "memory_limit"),
        ("--f fast", "must be a number"),
        ("--f nan", "f=nan"),
        ("1f1b --f 1,2", "4 stages"),
        ("--width 5", "from 32"),
        ("--svg - --width 80", "from 640"),
        ("--svg - --color never", "only to the terminal"),
        ("1f1b --svg - --ranks 64 --microbatches 2000", "can draw 200000 passes"),
        ("--svg nowhere/out.svg", "nowhere/out.svg"),
        ("--file nowhere.yaml", "Cannot read --file"),
    ],
)
def test_a_mistake_gets_one_message(command, line, message):
    said = command(line, fails=True)
    assert re.search(message, said)
    assert said.count("\n") == 1


def test_the_manual_shows_what_the_command_draws(command):
    line, shown = re.search(r"\$ megapar schedule (.*?)\n(.*?)```", PAGE, re.DOTALL).groups()
    assert command(line) == shown
    line = re.search(r"`megapar schedule ([^`]*) --svg [^`]*`", (ROOT / "README.md").read_text())[1]
    is_current = command(f"{line} --svg -") == (ROOT / "docs" / "schedules.svg").read_text()
    assert is_current, f"Run: megapar schedule {line} --svg docs/schedules.svg"


def test_it_does_not_import_torch():
    program = "import sys, megapar.cli as c; c.main(['schedule']); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("False\n")
