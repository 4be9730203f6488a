"""An OpenAI-compatible server on loopback, whose verdicts a test chooses."""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from openai.types.chat import ChatCompletion


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((time.monotonic(), self.path, self.headers["Authorization"], body))
        status, headers = server.refusals.pop(0) if server.refusals else (200, {})
        system, user = (message["content"] for message in body["messages"])
        text = server.reply(re.search(r"VERDICT-\w+", system)[0], user)
        choice = {"index": 0, "finish_reason": server.finish_reason, "message": {"role": "assistant", "content": text}}
        answer = ChatCompletion(id="a", created=0, model=body["model"], object="chat.completion", choices=[choice])
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer.model_dump_json().encode())

    def log_message(self, *_):
        pass


@contextmanager
def judge_server():
    """Yields the server. It keeps its `requests`, and answers with `refusals` first, and then by `reply`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.refusals = []
        server.finish_reason = "stop"
        server.reply = lambda mark, question: f"{mark}: 1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
