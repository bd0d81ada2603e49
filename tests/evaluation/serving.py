"""An OpenAI-compatible server on 127.0.0.1, whose replies a test chooses."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.tiny_model import TEMPLATE, make_tokenizer


def said(text, finish_reason="stop"):
    return {"message": {"content": text}, "finish_reason": finish_reason}


def parsed(text, finish_reason="stop", field="reasoning"):
    """Return the choice that a server with a reasoning parser makes of what its model wrote."""
    reasoning, _, content = text.removeprefix("<think>").partition("</think>")
    return {"message": {field: reasoning, "content": content or None}, "finish_reason": finish_reason}


def save_student(prompt_end=""):
    """Save a tokenizer whose template ends each prompt with `prompt_end`, and return its folder."""
    tokenizer = make_tokenizer()
    tokenizer.chat_template = f"{TEMPLATE}{{{{ {prompt_end!r} }}}}"
    tokenizer.save_pretrained("student")
    return "student"


class Server(ThreadingHTTPServer):
    """It answers with the statuses in `first`, and then with `reply(body)`, which returns a choice or a status."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.first = []
        self.reply = lambda body: said(r"\boxed{3}")
        self.headers, self.error, self.root = [], "no way", None  # `root` is the path of the weights.
        self.prompt_text = None  # what vLLM returns for `return_prompt_text`


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        self.server.headers.append(str(self.headers))
        status = self.server.first.pop(0) if self.server.first else 200
        choice = self.server.reply(body) if status == 200 else status
        reply = {"choices": [choice], "prompt_text": None}
        if isinstance(choice, int):
            status, reply = choice, {"error": self.server.error}
        elif body.get("return_prompt_text"):
            reply["prompt_text"] = self.server.prompt_text
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "model", "root": self.server.root}]}).encode())

    def log_message(self, *_):
        pass
