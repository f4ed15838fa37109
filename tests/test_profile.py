import json

import pytest

import gradloom as gl


def test_table_and_trace(tmp_path):
    step, x = gl.compile(lambda x: (x @ x).tanh()), gl.randn(64, 64)
    with gl.profile() as profile:
        expected = step(x)
        step(x).sum()
        with pytest.raises(RuntimeError, match="already running"), gl.profile():
            pass
    assert gl.equal(step(x), expected)
    (row,) = (line.split() for line in str(profile).splitlines() if "matmul + tanh" in line)
    assert row[2] == "2" and float(row[3]) > 0 and row[5] == "matmul"
    assert "tanh" not in profile.table(by="kernel")
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == ["matmul + tanh", "matmul + tanh", "sum"]
    assert events[0]["args"]["flops"] == 2 * 64**3
