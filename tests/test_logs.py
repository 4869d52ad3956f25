from vlplat import logs


def test_log_rotates_under_a_writer_that_keeps_it_open(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "LOG_BYTES", 10)
    with (path := tmp_path / "a.log").open("a", buffering=1) as other:
        for number in range(6):
            logs.append_to_log(path, f"line number {number}\n")
        other.write("still here\n")
    kept = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert kept == {"a.log": "line number 5\nstill here\n"} | {
        f"a.log.{n}": f"line number {5 - n}\n" for n in (1, 2, 3)
    }
