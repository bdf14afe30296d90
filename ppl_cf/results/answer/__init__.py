"""An answer: its numbers, its figures and its export."""

from ppl_cf.results.answer.answer import Answer, FollowUps, with_error

__all__ = ["Answer", "FollowUps", "with_error"]
