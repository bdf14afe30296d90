"""Bayesian networks, from files or from pgmpy, as Pyro models."""

from ppl_cf.model.networks.network import Network
from ppl_cf.model.networks.reading import read_network

__all__ = ["Network", "read_network"]
