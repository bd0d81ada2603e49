"""A user's task. Its scattered grades give a group rollouts of both signs."""

import zlib

from orarl import register_task


def register():
    register_task(
        "shout",
        score=lambda response, word: 1.0 if response == word.upper() else zlib.crc32(response.encode()) / 2**33,
        oracle=lambda word: word.upper(),
        instruction="Shout it.",
    )


if __name__ == "__main__":  # a launcher script, whose task exists in its own process alone
    import runpy

    register()
    runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
