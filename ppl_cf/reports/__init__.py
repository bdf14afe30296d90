"""What an SCM can show besides an answer: its steps, its cost, its graph, its draws, and methods compared."""

from ppl_cf.reports.comparing import compare
from ppl_cf.reports.describing import graph, plan, site_table, twin_graph
from ppl_cf.reports.explaining import explain
from ppl_cf.reports.simulating import simulate

__all__ = ["compare", "explain", "graph", "plan", "simulate", "site_table", "twin_graph"]
