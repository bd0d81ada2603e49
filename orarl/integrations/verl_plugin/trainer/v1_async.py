"""OraRL in verl's asynchronous trainer on shared GPUs (`trainer.v1.trainer_mode=colocate_async`).

A group's rollouts may come from older weights. Its oracle comes from none: it gets its old log-probs from the actor in
the step that trains it, and no correction for the sampler applies to it.
"""

from dataclasses import replace
from typing import Any

import transfer_queue as tq
from verl.trainer.ppo.v1.trainer_colocate_async import PPOTrainerColocateAsync

from orarl.data.schema import FORMAT_KEY, check_format
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout.replay import GROUP_FORMAT
from orarl.integrations.verl_plugin.trainer import stored_rows
from orarl.integrations.verl_plugin.trainer.stored_rows import TRAINING
from orarl.integrations.verl_plugin.trainer.v1 import V1Stages
from orarl.oracles.oracle import Fault


class AsyncTrainer(V1Stages, PPOTrainerColocateAsync):
    def _reissue_inflight_prompts(self, partition_id: str = TRAINING) -> int:
        """Take up the groups of a checkpoint. verl has restored their samples, and will restart the unfinished ones."""
        for uid in stored_rows.list_requests():  # one at a time, because a stock run's samples lack our columns
            [sample] = stored_rows.unbind(tq.kv_batch_get(keys=[uid], partition_id=TRAINING))
            self._restore_group(uid, sample)
        return super()._reissue_inflight_prompts(partition_id)

    def _restore_group(self, uid: str, sample: dict[str, Any]) -> None:
        rollouts, has_oracle = int(sample.get("__rollout_n__", self.config.actor_rollout_ref.rollout.n)), False
        if group := sample.get(switch.GROUP_COLUMN):
            check_format(self._resumed_folder() / "transfer_queue", group[FORMAT_KEY], GROUP_FORMAT)
            sample = sample | {"agent_name": group["loop"] or switch.SINGLE_TURN_LOOP}
            has_oracle = bool(group["oracle_turns"])
        prompt = self._builder.build(sample)
        if prompt.oracle.fault is None and not has_oracle:
            late = replace(prompt.oracle, fault=Fault.MISSING, reason="was not yet known when its group began")
            prompt = replace(prompt, oracle=prompt.replaced_oracle or late, replaced_oracle=None)
        self._sampling.add_group(uid, prompt, rollouts - has_oracle)
