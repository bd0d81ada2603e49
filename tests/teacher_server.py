"""A server that answers `/v1/completions` on 127.0.0.1 with a real model, in the way of vLLM and SGLang."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from tests.tiny_model import make_tokenizer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": name, "max_model_len": self.server.context} for name in self.server.names]})

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(request | {"key": self.headers["Authorization"]})
        fault, ids = server.faults.pop(0) if server.faults else None, request["prompt"]
        if fault == "slow":
            time.sleep(1)
        if isinstance(fault, int) or request["max_tokens"] < 1 or max(ids) >= len(server.tokenizer):
            return self.reply(fault if isinstance(fault, int) else 400, {"message": "Not now."})
        with torch.no_grad():
            every = server.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        ids = [*ids, int(every[-1].argmax())]
        values = [None, *every[range(len(every)), ids[1:]].tolist()]
        shown = slice(None) if request["echo"] and request["logprobs"] and fault != "no echo" else slice(-1, None)
        shown = slice(1, None) if fault == "no first token" else shown
        logprobs = {"tokens": [server.tokenizer.decode([id_]) for id_ in ids][shown], "token_logprobs": values[shown]}
        return self.reply(200, "<html>" if fault == "page" else {"choices": [{"logprobs": logprobs}]})

    def reply(self, status, body):
        with contextlib.suppress(ConnectionError):  # The client may have given up.
            self.send_response(status)
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(model, tokenizer=None, names=("big",), context=4096):
    """Each item of the server's `faults` spoils one request. It is a status, or a name that `do_POST` knows."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(model=model, tokenizer=tokenizer or make_tokenizer(), names=names, context=context)
        server.url, server.requests, server.faults = f"http://127.0.0.1:{server.server_port}/v1", [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
