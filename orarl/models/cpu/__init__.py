"""What a model needs to sample and train on a CPU: a sampler, and stand-ins for the kernels of a GPU."""
