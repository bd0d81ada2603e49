"""The first stage of a run, which trains on oracles or demonstrations and samples nothing."""
