"""EasyR1's data set, changed so that its samples are numbered and one file may hold both images and videos."""

import functools
from typing import Any

from verl.utils.dataset import RLHFDataset

from orarl.errors import OraRLError, suggest
from orarl.samples.host_layouts import as_sample
from orarl.samples.sample import Sample

NUMBER = "orarl_number"  # the column of a batch that holds each sample's position in the data set


class Dataset(RLHFDataset):
    def __getitem__(self, index: int) -> dict[str, Any]:
        return dict(super().__getitem__(index)) | {NUMBER: index}

    @property
    def mixes_media(self) -> bool:
        return {self.image_key, self.video_key} <= set(self.dataset.column_names)

    def read_sample(self, number: int, task: str | None) -> Sample:
        """Return the sample in verl's layout, without opening its media. A `task` replaces its `data_source`."""
        row = self._without_media[number]
        if self.answer_key not in row:
            raise OraRLError(f"data.answer_key={self.answer_key} is not a column. {suggest(self.answer_key, row)}")
        markers = {self.image_key: "<image>", self.video_key: "<video>"}
        # `_build_messages` only needs to know which kind of media the sample has, so a marker stands in for the files.
        media = {
            key: [marker]
            for key, marker in markers.items()
            if key in self.dataset.column_names and marker in row[self.prompt_key]
        }
        messages = self._build_messages(row | media)
        return as_sample(row, self.answer_key, number, task) | {"raw_prompt": messages}

    def _build_messages(self, example: Any) -> Any:
        """Also remove the unused media column, because EasyR1 then reads images from any sample with that column."""
        if self.prompt_key not in example:
            raise OraRLError(f"data.prompt_key={self.prompt_key} is not a column. {suggest(self.prompt_key, example)}")
        for key in (self.image_key, self.video_key):
            if key in example and example[key] is None:  # the sample lacks the field
                example[key] = []
        if self.image_key in example and self.video_key in example:
            if example[self.image_key] and example[self.video_key]:
                raise OraRLError(f"EasyR1 reads no row with both images and videos: {example[self.prompt_key]!r}.")
            del example[self.image_key if example[self.video_key] else self.video_key]
        return super()._build_messages(example)

    @functools.cached_property
    def _without_media(self) -> Any:
        self._build_messages(self.dataset[0])  # raises for a wrong key
        return self.dataset.remove_columns(list({self.image_key, self.video_key} & {*self.dataset.column_names}))
