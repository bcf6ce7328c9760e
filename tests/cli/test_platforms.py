"""What Windows does differently: code pages, arguments, and files that are open. It holds everywhere."""

import subprocess
import sys
import threading

from gatewise.outputs import write_atomically


def test_a_name_reaches_a_pipe_as_it_was_typed(tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "expanded")
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    name = "نموذج %WORD% $WORD"
    line = [sys.executable, "-m", "gatewise", "export", name, "-o", "model.onnx"]
    assert name in subprocess.run(line, cwd=tmp_path, capture_output=True).stderr.decode()


def test_a_file_is_replaced_once_its_reader_has_finished(tmp_path):
    path = tmp_path / "نموذج"
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        closing = threading.Timer(0.05, reader.close)
        closing.start()
        write_atomically(path, b"new")
        closing.join()
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("نموذج", b"new")]
