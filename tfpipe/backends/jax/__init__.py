"""JAX's meshes, with the weights and the optimizer divided among a host's devices."""

from tfpipe.plumbing import runtime

runtime.start_keras("jax")
