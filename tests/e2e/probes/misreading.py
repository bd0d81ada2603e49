"""Loaded as `model.external_lib`, it makes the sampler misread the prompts, in the way that MISREADS names."""

import os

import wrapt

LONG = 16  # tokens; only such a prompt is made longer


def misread(prompt):
    if os.environ["MISREADS"] == "tokens":
        return [4 + (token + 7) % 90 for token in prompt]
    return prompt + prompt[-1:] * (len(prompt) > LONG)


class Misreading:
    """Stands between the plugin's check of a request and the server."""

    def __init__(self, server):
        self.generate, self._server = self, server

    def remote(self, **request):
        return self._server.generate.remote(**request | {"prompt_ids": misread(request["prompt_ids"])})


wrapt.register_post_import_hook(
    lambda module: wrapt.wrap_function_wrapper(
        module.Requests, "_send", lambda send, _, args, request: send(Misreading(args[0]), **request)
    ),
    "orarl.integrations.verl_plugin.rollout.requests",
)
