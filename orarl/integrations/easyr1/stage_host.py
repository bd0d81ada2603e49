"""EasyR1's trainer as the host of the first stage."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
import torch
from verl.protocol import DataProto, pad_dataproto_to_divisor, unpad_dataproto
from verl.utils.dataset import collate_fn

from orarl.integrations.easyr1.config import Config
from orarl.integrations.easyr1.dataset import NUMBER
from orarl.integrations.easyr1.run_setup import Setup
from orarl.models.passes.packing import TokenRow
from orarl.samples.sample import Sample
from orarl.training.demonstration_stream import EncodedDemonstration
from orarl.training.group_log import EASYR1_LOG
from orarl.training.imitation.host import Host, Replayed, Reply, RunFacts
from orarl.training.rows import Prompt
from orarl.training.run_record import RunRecord, identify_experiment, name_method

_MEDIA = "multi_modal_data"


class EasyR1Host(Host):
    def __init__(self, trainer: Any, setup: Setup) -> None:
        self._trainer, self._setup, self._dataset = trainer, setup, trainer.train_dataloader.dataset
        config, actor = trainer.config, trainer.config.worker.actor
        self._media_settings = {name: getattr(config.data, name) for name in ("min_pixels", "max_pixels", "video_fps")}
        self._batches: Iterator[Any] | None = None
        self.facts = RunFacts(
            steps=trainer.training_steps,
            prompts=config.data.rollout_batch_size,
            rollouts=config.worker.rollout.n,
            rate=actor.optim.lr,
            seed=config.data.seed,
            validates_every=config.trainer.val_freq,
            saves_every=config.trainer.save_freq,
            folder=Path(config.trainer.save_checkpoint_path),
            model_config=setup.model_config,
            uses_lora=actor.model.lora.rank > 0,
            record=_make_record(config),
            fast_paths=setup.fast_paths,
            ranks=config.ranks,
            obstacle="worker.actor.fsdp.enable_cpu_offload allows one micro-batch" * actor.fsdp.enable_cpu_offload,
        )

    @property
    def step(self) -> int:
        return int(self._trainer.global_step)

    @step.setter
    def step(self, number: int) -> None:
        self._trainer.global_step = number

    def list_sources(self) -> list[str]:
        return [str(sample.get("data_source")) for sample in map(self._setup.read_sample, range(len(self._dataset)))]

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        return [{**self._setup.read_sample(number), NUMBER: number} for number in numbers]

    def read_next_step(self) -> list[Sample]:
        numbers: list[int] = []
        while len(numbers) < self.facts.prompts:
            if self._batches is None or (batch := next(self._batches, None)) is None:
                self._batches = iter(self._trainer.train_dataloader)
            else:
                numbers += map(int, batch[NUMBER])
        return self.read(numbers)

    def hand_over_data(self) -> None:
        """Make EasyR1's loop go on in the data where the stage stopped."""
        if self._batches is not None:
            self._trainer.train_dataloader.load_state_dict(self._trainer.train_dataloader.state_dict())

    def answer(self, samples: Sequence[Sample]) -> list[Reply | None]:
        workers, replies = self._trainer.actor_rollout_ref_wg, list[Reply | None]()
        workers.prepare_rollout_engine()
        size = self.facts.prompts * self.facts.rollouts
        as_in_validation = self._trainer.config.worker.rollout.val_override_config
        for start in range(0, len(samples), size):
            chosen = [self._dataset[sample[NUMBER]] for sample in samples[start : start + size]]
            rows = DataProto.from_single_dict(collate_fn(chosen))
            prompts = rows.pop(["input_ids", "attention_mask", "position_ids"], ["raw_prompt_ids", _MEDIA])
            prompts.meta_info = {**as_in_validation, **self._media_settings, "n": 1}
            prompts, padding = pad_dataproto_to_divisor(prompts, workers.world_size)
            rows = rows.union(unpad_dataproto(workers.generate_sequences(prompts), padding))
            scores, _ = ray.get(self._trainer.reward_fn.compute_reward.remote(rows))
            for score, tokens, mask in zip(
                scores.sum(-1), rows.batch["responses"], rows.batch["response_mask"], strict=True
            ):
                replies.append(Reply(score.item(), tokens[mask.bool()].tolist()))
        workers.release_rollout_engine()
        return replies

    def replay(self, samples: Sequence[Sample], prompts: Sequence[Prompt]) -> list[Replayed]:
        scores = self._setup.call_reward(samples, [prompt.oracle for prompt in prompts])
        return list(map(Replayed, scores, map(self._as_row, samples, prompts)))

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._trainer.actor_rollout_ref_wg.call_stage(method.__name__, *args, **kwargs)[0]

    def validate(self, is_step: bool) -> dict[str, float]:
        return dict(self._trainer._validate())

    def log(self, metrics: dict[str, float]) -> None:
        self._trainer.logger.log(data=metrics, step=self.step)

    def save_step(self) -> None:
        self._trainer._save_checkpoint()

    def save_actor(self, folder: Path) -> None:
        self._trainer.actor_rollout_ref_wg.save_checkpoint(str(folder))

    def load_actor(self, folder: Path) -> None:
        self._trainer.actor_rollout_ref_wg.load_checkpoint(str(folder))

    def _as_row(self, sample: Sample, prompt: Prompt) -> EncodedDemonstration:
        """The response's positions go on from the prompt's last, as EasyR1's sampler has them."""
        read, response = self._dataset[sample[NUMBER]], torch.tensor(prompt.oracle.token_ids)
        is_token = read["attention_mask"].bool()
        positions = read["position_ids"][..., is_token]
        positions = torch.cat([positions, positions[..., -1:] + torch.arange(1, len(response) + 1)], -1)
        has_media = any(len(files) for files in read.get(_MEDIA, {}).values())
        media = ray.put((read[_MEDIA], self._media_settings)) if has_media else None
        row = TokenRow(read["input_ids"][is_token], response, positions)
        return EncodedDemonstration.of_oracle(prompt.oracle.sample, row, torch.ones_like(response), media)


def _make_record(config: Config) -> RunRecord:
    log = Path(config.trainer.save_checkpoint_path, EASYR1_LOG).absolute()
    return RunRecord(
        method=name_method(config.settings, config.algorithm.adv_estimator),
        experiment=identify_experiment(config.to_dict()),
        log=str(log) if "file" in config.trainer.logger else None,
        model=config.worker.actor.model.model_path,
        adapter=None,  # EasyR1 saves the adapter's config itself.
        precision=config.worker.rollout.dtype,
        max_tokens=config.data.max_response_length,
        template_options={},
    )
