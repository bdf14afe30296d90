"""The crow and the chase, told with response functions."""

from ppl_cf.response_functions import response_function

NEVER, SAME, OPPOSITE, ALWAYS = range(4)
BOTH, EQUAL = 8, 9


def crow() -> None:
    """A crow (C) draws Bastet (B) out and keeps Oscar (O) in. When both cats are out, there is a chase (W).

    Examples
    --------
    >>> from ppl_cf.models.crow import crow
    >>> round(cf.SCM(crow).query("W(B=1)", given={"B": 0}).mean, 5)
    0.79435
    """
    crow_is_out = response_function("C", [], [0.4, 0.6])
    bastet = response_function("B", [crow_is_out], {NEVER: 0.07, SAME: 0.90, OPPOSITE: 0.03})
    oscar = response_function("O", [crow_is_out], {NEVER: 0.05, OPPOSITE: 0.85, ALWAYS: 0.10})
    response_function("W", [bastet, oscar], {NEVER: 0.05, BOTH: 0.90, EQUAL: 0.05})
