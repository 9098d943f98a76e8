import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from robustcore.data import archives, download
from robustcore.errors import UserError

with zipfile.ZipFile(_buffer := io.BytesIO(), "w") as _archive:
    _archive.writestr("inside.txt", "data" * 100)
CONTENT = _buffer.getvalue()
RESPONSES = {
    "missing": (404, b"", 0),
    "page": (200, b"<html>Sign in</html>", 20),
    "half": (200, CONTENT[:100], len(CONTENT)),
    "good": (200, CONTENT, len(CONTENT)),
}


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body, length = RESPONSES[self.path.split("/")[1]]
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(params=[f"md5:{hashlib.md5(CONTENT).hexdigest()}", None], ids=["checksum", "no checksum"])
def download_from_mirrors(request, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    (tmp_path / "extracted").mkdir()

    def extract(directory, digests):
        try:
            archives.extract_archives([directory], tmp_path / "extracted")
        except UserError:
            (tmp_path / "extracted" / "0").rmdir()
            raise

    def download_from(*names):
        mirrors = [
            {"base": f"http://127.0.0.1:{server.server_port}/{name}/", "files": {"a.zip": request.param}}
            for name in names
        ]
        monkeypatch.setattr(download, "load_mirrors", lambda dataset: mirrors)
        download.download_dataset("pacs", tmp_path / "downloads" / "pacs", extract)

    yield download_from
    server.shutdown()
    server.server_close()


def test_the_next_mirror_is_tried_after_each_kind_of_failure(download_from_mirrors, tmp_path):
    download_from_mirrors("missing", "page", "half", "good")
    assert [path.read_bytes() for path in (tmp_path / "downloads").rglob("*.*")] == [CONTENT]


def test_when_all_fail_nothing_is_cached_and_the_manual_steps_are_named(download_from_mirrors, tmp_path):
    with pytest.raises(UserError, match="reproduce data pacs --from PATH") as error:
        download_from_mirrors("missing", "page", "half")
    assert all(f"/{name}/" in str(error.value) for name in ("missing", "page", "half"))
    assert not list((tmp_path / "downloads").iterdir())


def test_runtime_error_of_the_hub_client_moves_on_to_the_next_mirror(tmp_path, monkeypatch):
    def fail_download(repository, **options):
        raise RuntimeError("CAS service error")

    monkeypatch.setattr("huggingface_hub.snapshot_download", fail_download)
    monkeypatch.setattr(download, "load_mirrors", lambda dataset: [{"hub": name, "revision": "0"} for name in "ab"])
    with pytest.raises(UserError, match=r"(?s)--from PATH.*set a : RuntimeError.*set b : RuntimeError"):
        download.download_dataset("pacs", tmp_path / "pacs", None)
