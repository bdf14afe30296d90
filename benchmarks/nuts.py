"""NumPyro's NUTS, on one thread, as a peer."""

import os

os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1")

import jax
import numpy as np
import numpyro


def run_nuts(model, draws, warmup=500):
    """Draws by site, compiling included. The model takes `jax.numpy`, `numpyro` and its distributions."""
    jax.clear_caches()
    kernel = numpyro.infer.NUTS(lambda: model(jax.numpy, numpyro, numpyro.distributions))
    chain = numpyro.infer.MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
    chain.run(jax.random.key(0))
    return {name: np.asarray(values, dtype=float) for name, values in chain.get_samples().items()}
