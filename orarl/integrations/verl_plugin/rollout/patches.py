"""The index of the patches to verl's agent loops. Every `import verl` loads this file."""

from collections.abc import Callable
from typing import Any

from orarl.integrations.patching import Patch
from orarl.integrations.verl_plugin import switch

ORACLE_LOOP = Patch(
    target="verl.experimental.agent_loop.agent_loop",
    members=("_agent_loop_registry",),
    reason="The public `register` needs our class, which cannot be imported while verl's package is half loaded.",
    remove_when="`register` takes the name of a class.",
)
REUSE_ROW_INPUTS = Patch(
    target="verl.experimental.agent_loop.agent_loop:AgentLoopWorker",
    members=("_compute_multi_modal_inputs",),
    reason="It runs the processor on a prompt's media twice for every row. Our loop has already done so for the group.",
    remove_when="An agent loop can return the processor's outputs.",
)


def install() -> None:
    loop = {switch.ORACLE_LOOP: {"_target_": f"{__package__}.oracle_loop.OracleLoop"}}
    ORACLE_LOOP.on_import(lambda module: module._agent_loop_registry.update(loop))
    REUSE_ROW_INPUTS.wrap_on_import(_compute_multi_modal_inputs=_reuse_or_compute)


def _reuse_or_compute(compute: Callable[..., Any], worker: Any, output: Any, input_ids: Any) -> Any:
    inputs = (output.multi_modal_data or {}).get(switch.ROW_INPUTS)
    return compute(worker, output, input_ids) if inputs is None else dict(inputs)  # verl takes entries out of it.
