"""The tour that `ppl-cf demo` prints. Every number is computed as it runs."""

from ppl_cf.models.crow import crow
from ppl_cf.models.feeder import feeder
from ppl_cf.models.feeder_no_window import feeder_no_window
from ppl_cf.scm import SCM


def _ask(scm: SCM, words: str, target: str, given: str) -> None:
    print(f"  {words}\n      P({target} | {given}) = {scm.query(target, given=given).mean:.5f}")


def main() -> None:
    """Print the tour."""
    print("The feeder. On a warm day (T) the door is open (D), so Oscar (O) and Bastet (B) go out,")
    print("and the birds leave (L).")
    scm = SCM(feeder_no_window)
    _ask(scm, "Prediction: if Bastet is in, the birds have stayed.", "L == 0", "B == 0")
    _ask(scm, "Abduction: if the birds have stayed, the door is shut.", "D == 0", "L == 0")
    _ask(scm, "Transduction: if Oscar is out, so is Bastet.", "B == 1", "O == 1")
    _ask(
        scm,
        "Action: if the door is shut and Bastet sneaks out, the birds leave and Oscar stays in.",
        "L(B=1) == 1 and O(B=1) == 0",
        "D == 0",
    )
    _ask(
        scm,
        "Counterfactual: if the birds have left, they would have left had Bastet stayed in.",
        "L(B=0) == 1",
        "L == 1",
    )

    print("\nNow Bastet can also sneak out of a window (W). Warm days and sneaking each have probability 0.5.")
    _ask(SCM(feeder), "The birds have left. Would they have stayed, had Bastet stayed in?", "L(B=0) == 0", "L == 1")

    print("\nThe crow (C) tends to draw Bastet out and keep Oscar in. If both are out, there is a chase (W).")
    scm = SCM(crow)
    _ask(scm, "Bastet is in. Is the crow away?", "C == 0", "B == 0")
    _ask(scm, "Had we put her out, would Oscar be out?", "O(B=1) == 1", "B == 0")
    _ask(scm, "Had we put her out, would there be a chase?", "W(B=1) == 1", "B == 0")
    _ask(
        scm,
        "Seeing is not doing. When she is seen out, the crow is usually there, and a chase is rare.",
        "W == 1",
        "B == 1",
    )

    print(f"\nStep by step: {scm.explain('W(B=1)', given='B == 0')}")
