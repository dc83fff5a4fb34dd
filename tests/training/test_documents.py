"""What `--data` may hold."""

import pytest

from ds_ops.training.documents import read_documents

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
LINES = (
    '{"text": "one\\ntwo", "id": 7}\n'
    "\n"
    '{"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, '
    '{"role": "assistant", "content": "Hello"}], "text": null}\n'
    '{"text": "café\u2028noir"}\n'
)


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_documents(str(folder / name))


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
@pytest.mark.parametrize(
    "saved",
    [LINES, "\ufeff" + LINES, LINES.replace("\n", "\r\n"), LINES.replace("\n", "\r"), LINES.strip(), LINES + " \n\n"],
    ids=["plain", "BOM", "CRLF", "CR", "no last newline", "blank lines"],
)
def test_json_lines_are_read_as_people_save_them(tmp_path, name, saved):
    assert read(tmp_path, name, saved) == [(1, "one\ntwo"), (3, CHAT), (4, "café\u2028noir")]


def test_plain_text_keeps_its_paragraphs(tmp_path):
    assert read(tmp_path, "data.txt", "\ufeff\r\n{a} b\r\n\r\n  c\r\n") == [(1, "{a} b\n\n  c")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "bad JSON at column 10"),
        (b'{"body": "a"}', r'among the fields \["body"\]'),
        (b'{"text": 5}', "found 5 in place of a text"),
        (b"[1]", r"found \[1\]"),
        (b'{"messages": "a"}', "must be a list"),
        (b'{"messages": [{"role": "user", "content": "a"}, {"content": "b"}]}', 'message 2: .* a "role"'),
        (b'{"messages": [{"role": "user"}]}', "message 1: found null"),
        (b'{"text": "\\ud83d"}', "lacks its other half"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, message):
    with pytest.raises(ValueError, match=f"data.jsonl, line 3.*{message}"):
        read(tmp_path, "data.jsonl", b'{"text": "a"}\r\n\r\n' + line + b"\r\n")


@pytest.mark.parametrize(
    ("content", "message"), [("\n \n", "no text"), ('{"text": ""}', "no text"), ("abc".encode("utf-16-le"), "UTF-8")]
)
def test_a_file_without_usable_text_is_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, "data.txt", content)


@pytest.mark.parametrize("name", ["data.json", "data"])
@pytest.mark.parametrize("content", ['[{"text": "a"}]', '[\n  {\n    "text": "a"\n  }\n]\n'], ids=["dense", "indented"])
def test_a_json_array_is_refused_with_the_cure(tmp_path, name, content):
    with pytest.raises(ValueError, match="is one JSON array: give each record a line"):
        read(tmp_path, name, content)


def test_a_line_that_is_nested_too_deeply_is_named_by_its_number(tmp_path):
    with pytest.raises(ValueError, match=r"data\.jsonl, line 2: the JSON is nested too deeply"):
        read(tmp_path, "data.jsonl", '{"text": "a"}\n{"text": ' + "[" * 100_000)
