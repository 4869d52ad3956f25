import json
import os
import subprocess

import jsonschema

from tests.support import weightless
from tests.support.documents import pdf
from tests.support.photos import photo, user
from tests.support.server import VLPLAT, Site, eventually

CAT = photo("chelsea", (200, 120))


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_llava_file_is_answered_in_order_and_a_mended_row_is_asked_again(site, tmp_path):
    (images := tmp_path / "images").mkdir()
    (images / "cat.png").write_bytes(CAT)
    (images / "broken.png").write_bytes(CAT[:200])
    asked = [
        ("cat.png", "Describe."),
        ("broken.png", "Why?"),
        ("gone.png", "Why?"),
        ("cat.png", "Long. " * 9000),
    ]
    rows = [{"question_id": 10 + n, "image": image, "text": text} for n, (image, text) in enumerate(asked)]
    (tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    out = tmp_path / "new" / "out.jsonl"
    command = ["batch", "tiny", tmp_path / "in.jsonl", "--image-dir", images, "--out", out, "--max-tokens", 6]
    assert "1 of 4 answered, 3 failed" in site.run(*command, ok=False).stderr
    first, *failed = lines(out)
    expected = site.chat("tiny", user(CAT, "Describe."), max_tokens=6).json()["choices"][0]["message"][
        "content"
    ]
    assert (first["question_id"], first["prompt"], first["text"], first["error"]) == (
        10,
        "Describe.",
        expected,
        None,
    )
    assert [line["error"]["code"] for line in failed] == ["invalid_image"] * 2 + ["context_length_exceeded"]
    assert "broken.png" in failed[0]["error"]["message"]

    (images / "gone.png").write_bytes(CAT)
    site.run(*command, ok=False)
    assert [(line["question_id"], not line["error"]) for line in lines(out)] == [
        (10, True),
        (11, False),
        (12, True),
        (13, False),
    ]
    assert lines(out)[0] == first  # asked again, it would have had cached tokens


def test_folder_is_answered_under_a_schema_and_a_bad_schema_stops_the_job(site, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "cat.png").write_bytes(CAT)
    (folder / "scan.pdf").write_bytes(pdf("One", "Two"))
    file, out = tmp_path / "schema.json", tmp_path / "out.jsonl"
    command = [
        "batch",
        "tiny",
        folder,
        "--prompt",
        "What?",
        "--detail",
        "low",
        "--schema",
        file,
        "--out",
        out,
    ]
    file.write_text('{"type": "array", "uniqueItems": true}')
    assert "uniqueItems" in site.run(*command, ok=False).stderr and not lines(out)
    schema = {"type": "array", "items": {"enum": ["cat", "scan"]}, "minItems": 1, "maxItems": 2}
    file.write_text(json.dumps(schema), encoding="utf-16")
    site.run(*command)
    assert [line["question_id"] for line in lines(out)] == ["cat.png", "scan.pdf"]
    for line in lines(out):
        jsonschema.validate(line["parsed"], schema)


def test_killed_job_resumes_with_no_row_lost_or_repeated(tmp_path):
    plugin, count = weightless.install(tmp_path / "plugin"), 200
    (tmp_path / "in.csv").write_text("id;text\n" + "".join(f"{n};Q{n}\n" for n in range(count)))
    out, path = (
        tmp_path / "out.jsonl",
        os.pathsep.join(filter(None, [str(plugin), os.environ.get("PYTHONPATH")])),
    )
    command = ["batch", "m", str(tmp_path / "in.csv"), "--out", str(out), "--max-tokens", "15"]

    def written():
        return out.read_bytes().count(b"\n") if out.exists() else 0

    with Site(tmp_path / "home", PYTHONPATH=path) as site, site.serving():
        site.launch(plugin, "m", backend="weightless", max_queue=24)  # less than the job sends
        for _ in range(2):
            start = written()
            with subprocess.Popen([VLPLAT, *command], env=site.environment) as job:
                eventually(lambda: site.replica("m")["stats"]["requests"] > 16)
                eventually(lambda start=start: written() > start + 20)
                job.kill()
        eventually(lambda: not site.replica("m")["stats"]["requests"])
        kept, taken = written(), site.replica("m")["stats"]["taken"]
        assert kept < count
        assert f"Resuming: {kept} of {count}" in site.run(*command).stderr
        assert site.replica("m")["stats"]["taken"] - taken == count - kept
    answers = [(line["question_id"], line["text"]) for line in lines(out)]
    assert answers == [(n, weightless.expected_text(f"Q{n}", 15)) for n in range(count)]
