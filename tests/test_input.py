"""Files that users type read alike however they were saved, or get a message with their line."""

import gzip
import json
import random
import re
import warnings

import pytest
import yaml

from megapar import llm
from megapar.cli.config_file import read_config
from megapar.cli.schedule import _read as read_schedule
from megapar.distributed.nccl import NcclSettings
from megapar.errors import ConfigError
from megapar.llm.data import corpus
from megapar.optim.layerzero_config import LayerZeROConfig
from megapar.planning.hardware import Hardware
from megapar.settings.files import read_from

LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 99}
LLAMA |= {"max_position_embeddings": 16, "rms_norm_eps": 1e-4, "rope_theta": 5e5}
LLAMA |= {"tie_word_embeddings": True, "initializer_range": 0.1, "attention_dropout": 0.1}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2, "n_inner": 8}
GPT2 |= {"n_positions": 4, "attn_pdrop": 0.2, "layer_norm_epsilon": 1e-4}
GPT = "num_layers: 2\nhidden_size: 8\nnum_attention_heads: 2\n"
NCCL = "dp:\n  max_ctas: 8\ntp:\n  min_ctas: 2\n  max_ctas: 4\n"

# For each kind of file: its reader, a sample, and what must come of that.
KINDS = {
    "model": (lambda p: read_config(p).layernorm_epsilon, GPT + "layernorm_epsilon: 1e-4\n", 1e-4),
    "transformers": (lambda p: read_config(p).vocab_size, json.dumps(LLAMA, indent=2), 99),
    "layerzero": (
        lambda path: LayerZeROConfig.from_yaml(path).ignored_modules,
        "zero3_size: 2\nignored_modules:\n  - größe\n",
        ["größe"],
    ),
    "nccl": (
        lambda path: dict(NcclSettings.read(path, False).groups)["tp"],
        NCCL,
        (("max_ctas", 4), ("min_ctas", 2)),
    ),
    "hardware": (lambda p: Hardware.load(p).dropout_ns, "base: h100-80gb\ndropout_ns: 5E-1\n", 0.5),
    "schedule": (lambda p: read_schedule(p).order(0), "orders:\n  - F0.0 B0.0\n", ["F0.0", "B0.0"]),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def fields_in(path):
    with read_from(path, "--any") as fields:
        return fields


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_reads_alike_however_it_is_saved(saved, kind):
    read, text, expected = KINDS[kind]
    edits = [("", ""), ("\n", "\r\n"), ("\n", "\r"), ("\n", " \t\n\t\n\n"), ("  ", "\t")]
    edits += [(": ", ":\t"), ("\n", "\t# ✅\n")]
    for old, new in edits:
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
            assert read(saved(text.replace(old, new).encode(encoding))) == expected, (new, encoding)
    assert read(saved(text.rstrip())) == read(saved(f"---\n{text}")) == expected


def test_values_have_their_plain_meaning(saved):
    numbers = {"1e-4": 1e-4, "+.5E3": 500.0, "5.e3": 5e3, "-2.5": -2.5, "!!float 1": 1.0}
    numbers |= {"010": 10, "08": 8, "32_000": 32000, "0x10": 16, "-3": -3}
    others = {"1:30": "1:30", "2024-13-01": "2024-13-01", "'1e-4'": "1e-4", "no": False, "~": None}
    for typed, meant in (numbers | others).items():
        value = fields_in(saved(f"a: {typed}"))["a"]
        assert (value, type(value)) == (meant, type(meant))
    merged = fields_in(saved("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: *a"))
    assert merged == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}, "c": {"x": 1, "y": 2}}
    assert fields_in(saved('{"a": "\\ud83d\\ude00", "b"\n: 1}')) == {"a": "😀", "b": 1}


def bomb(item, holder):
    levels = (f"a{n + 1}: &a{n + 1} {holder.format(f'*a{n}, ' * 9)}\n" for n in range(9))
    return f"a0: &a0 {item}\n" + "".join(levels)


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("a: 1\nb:\n  c: 1\n  c: 2", 4, "c is given twice, first on line 3"),
        ('{"a": 1,\r\n"a": 2}', 2, "a is given twice"),
        ("# Note\na:1\nb: 2", 2, "a colon and a space, in 'a:1'"),
        ("a: 1\nb:\xa02\nc: 3", 2, r"a colon and a space, in 'b:\xa02'"),
        ("a: 1\n  b: 2", 2, "in 'b: 2'"),
        ("a:\n\tb: 1\n  c: 2", 3, "Indent with spaces alone"),
        ("a: 1\nb: [1,\n  2\n\n", 2, "in 'b: [1,'"),
        ("\na = 1", 2, "expected fields"),
        ("a: 1\n---\na: 2", 2, "another document"),
        ('{"a": 1\n"b": 2}', 2, "not JSON at column 1 (Expecting ','"),
        # These three are YAML, with a name that a reader of `config.json` would pass over.
        ('{"a": 1,\n“b”: 2}', 2, r"'\u201cb\u201d' is not a name"),
        ('{"a": 1,\n\xa0"b": 2}', 2, "is not a name"),
        ('{"a": 1,\n/* c */ "b": 2}', 2, "is not a name"),
        ('{"a": 1,\n"b": 128,256, "c": 3}', 2, "'256' has no colon and value"),
        ("a: 1\nb: {c: 0,1}", 2, "'1' has no colon and value"),
        ("# one\u2028two\na: 1\na: 2", 3, "given twice, first on line 2"),
        ('{"a":\n0.' + "9" * 5000 + "}", 2, "limit of 100 digits"),
        ("a: 1\n[b]: 2", 2, "a name is expected"),
        ("a: 1\r\n# café".encode("cp1252"), 2, "not text in UTF-8"),
        ("a: 1\nb: 2".encode("utf-16")[:-1], 2, "not text in UTF-8"),
        ("a: 1\nb: é\x7f", 2, r"the character '\x7f'"),
        ("a: 1\nb: !!bool 7", 2, "cannot be read as 'bool'"),
        ("a: !!python/object/apply:os.getpid []", 1, "cannot be read as 'python/object"),
        ("a: 1\nb: " + "9" * 101, 2, "limit of 100 digits"),
        ('{"a":\n' + "9" * 5000 + "}", 2, "limit of 100 digits"),
        ('{"a":\n' + "[" * 32 + "]" * 32 + "}", 2, "limit of 32 levels"),
        ('{"a":\n' + "[" * 10**6, 2, "limit of 32 levels"),
        ("a:\n" + "- " * 10**5, 2, "limit of 32 levels"),
        ("a: &a [*a]", 1, "limit of 32 levels"),
        ("a: [" + "1," * 200_000 + "]", 1, "limit of 200,000 values"),
        (bomb("x" * 999, "[{}]"), 1, "aliases expand"),
        (bomb(f"{{x: {'x' * 999}}}", "{{<<: [{}]}}"), 1, "aliases expand"),
        ("a: 1" + " " * 2**20, None, "limit is 1,048,576 bytes"),
        ("# Nothing", None, "expected fields"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_fault_has_its_line_and_cause(saved, content, line, cause):
    path = saved(content)
    start = re.escape(f"--any {path}{f', line {line}' if line else ''}: ")
    with pytest.raises(ConfigError, match=f"^{start}.*{re.escape(cause)}"):
        fields_in(path)


def test_what_is_just_within_the_limits_is_read(saved):
    nested = "[" * 31 + "9" * 100 + "]" * 31
    for text in (f'{{"a": {nested}}}', f"a: {nested}"):
        assert fields_in(saved(text.ljust(2**20))) == {"a": json.loads(nested)}


@pytest.mark.parametrize(
    ("kind", "content", "start"),
    [
        ("model", "# seq_length: 1\n" + GPT + "seq_length: 0", ", line 5: seq_length=0"),
        ("model", GPT + "\nnum_layer: 1", ", line 5: 'num_layer' is not a field"),
        ("model", GPT + f"vocab_size: {10**30}", ", line 4: vocab_size=10+ is past the limit"),
        ("model", GPT.replace("2", "16385", 1), ", line 1: num_layers=16385 is past the limit"),
        ("model", GPT + "normalization: " + "x" * 10**5, ", line 4: .{0,400} must be one of"),
        ("model", "num_layers: 2", ": hidden_size is missing"),
        ("layerzero", "zero3_size: 2\nparam_dtype: fp8", ", line 2: "),
        ("nccl", NCCL.replace("4", "x"), ", line 5: max_ctas: 'x', under tp"),
        ("nccl", NCCL.replace("8", "x"), ", line 2: max_ctas: 'x', under dp"),
        ("nccl", NCCL.replace("4", str(2**31)), ", line 5: max_ctas: 2147483648, under tp"),
        ("hardware", "base: h100-80gb\nname: a\ntflops: 1,5", ", line 3: "),
        ("hardware", f"base: h100-80gb\ngpus_per_node: {2**20 + 1}", ", line 2: .* to 1,048,576"),
        ("schedule", "orders:\n- F0.0 B0.0\n- F0.0 B", r", line 3: orders\[1\]\[1\]"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_value_has_its_line(saved, kind, content, start):
    with pytest.raises(ConfigError, match=f"/file{start}"):
        KINDS[kind][0](saved(content))


@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=lambda config: config["model_type"])
def test_a_wrong_value_under_transformers_name_has_its_line(saved, config):
    for line, key in enumerate(config, 3):
        decoy = {"vision_config": None}
        text = json.dumps(decoy | config | {key: "x"}, indent=1)
        with pytest.raises(ConfigError, match=f", line {line}: "):
            read_config(saved(text.replace("null", json.dumps(config))))


@pytest.mark.parametrize("kind", KINDS)
def test_random_edits_are_read_or_refused(saved, kind):
    read, text, _ = KINDS[kind]
    pieces = [
        *"\n\t :-,[]{}#&*!|>'\"%?.0e\\\x85\u2028\ufeffé",
        "null",
        "1e999",
        "&a ",
        "*a",
        "<<: ",
    ]
    pieces += ["!!set ", "!!binary ", "!!timestamp ", "!!omap ", "[[1]]", "{1: 2}", "true", "\n---"]
    rng, outcomes = random.Random(kind), set()
    for _ in range(200):
        edited = text
        for _ in range(rng.randint(1, 3)):
            at = rng.choice([m.end() for m in re.finditer(r": |\n|\b", edited)])
            edited = edited[:at] + rng.choice(pieces) + edited[at + rng.choice([0, 0, 1, 2]) :]
        try:
            read(saved(edited))
            outcomes.add("read")
        except ConfigError as error:
            assert "/file" in str(error) and "\n" not in str(error), edited
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_what_pyyaml_and_json_write_is_read_back(saved):
    rng = random.Random(0)

    def value(depth):
        if depth and rng.random() < 0.7:
            items = [value(depth - 1) for _ in range(rng.randrange(4))]
            return rng.choice([items, {f"k{n}": item for n, item in enumerate(items)}])
        words = "größe\tof: a # b\n" * rng.randrange(9)
        return rng.choice([None, True, rng.randint(-999, 999), 10 ** rng.uniform(-30, 30), words])

    for _ in range(100):
        fields = {"a": value(4)}
        for text in (json.dumps(fields), yaml.safe_dump(fields, allow_unicode=True)):
            assert fields_in(saved(text)) == fields


def texts_in(path, **reading):
    return [piece.text for piece in corpus.pieces_of(path, corpus.Reading(**reading))]


def test_byte_order_marks_are_no_part_of_a_corpus(saved):
    joined = b"".join(f'{{"text": "{text}"}}\r\n'.encode("utf-8-sig") for text in "ab")
    assert texts_in(saved(joined, "a.jsonl")) == ["a", "b"]
    assert texts_in(saved("\ufeffa\r\n".encode("utf-16-le")), encoding="utf-16-le") == ["a\n"]


def test_a_record_is_refused_if_it_has_two_texts_or_no_end(saved, monkeypatch):
    path = saved('{"id": 1, "id": 1, "text": "a"}\n{"text": "b", "text": "c"}', "a.jsonl")
    with pytest.raises(ConfigError, match=r"a\.jsonl, line 2: 'text' is given twice"):
        texts_in(path)
    monkeypatch.setattr(corpus, "_MAX_RECORD_CHARS", 20)
    with pytest.raises(ConfigError, match=r"a\.jsonl, line 1: this is past the limit of 20 char"):
        texts_in(path)


def test_a_text_that_is_taken_as_bytes_says_when_its_editor_shows(saved):
    text = "All work and no play.\n" * 9
    for content in (text.encode("utf-16"), text.encode("utf-8-sig"), text.replace("\n", "\r\n")):
        with pytest.warns(UserWarning, match="file, line 1, has a byte-order mark or a Windows"):
            llm.TextDataModule(saved(content), seq_length=4, batch_size=1)
    others = gzip.compress(text.encode()), text.encode("utf-16-le"), text.replace("\n", "\r")
    for content in (*others, json.dumps({"text": text})):
        with pytest.warns(UserWarning, match="file, line 1, is not plain text"):
            llm.TextDataModule(saved(content), seq_length=4, batch_size=1)
    with warnings.catch_warnings(action="error"):
        llm.TextDataModule(saved(text), seq_length=4, batch_size=1)
