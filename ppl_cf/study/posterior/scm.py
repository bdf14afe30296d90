"""The SCM that a study's posterior comes back as."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.distributions import Distribution

from ppl_cf.errors import QueryError
from ppl_cf.language.question import Given, ask
from ppl_cf.language.states import SpeltStates
from ppl_cf.scm import SCM, Do
from ppl_cf.study.labels import Levels, StudyVocabulary
from ppl_cf.study.posterior.response_model import ResponseModel

# A stochastic action changes the model, whose tables must then be found by running it. Past this, that takes minutes.
_WIDE = 256


class PosteriorSCM(SCM):
    """An SCM that reads labels as its study does, and lists the study's priors with every answer."""

    def __init__(
        self,
        model: ResponseModel,
        levels: Mapping[str, Levels],
        draws: Mapping[str, np.ndarray],
        notes: list[str],
    ) -> None:
        """`draws` are laid out by chain and draw."""
        super().__init__(
            model,
            states={name: SpeltStates(level.labels) for name, level in levels.items() if level.labels},
            posterior_samples={site: values.reshape(-1, *values.shape[2:]) for site, values in draws.items()},
            num_chains=len(next(iter(draws.values()))),
        )
        own = {
            site: Levels(tuple(map(float, range(draws[district.theta].shape[-1]))))
            for district in model.districts
            for site in (district.theta, district.choice)
        }
        self._labels, self._notes = StudyVocabulary({**levels, **own}), notes
        self._is_wide = any(district.weights_a_draw > _WIDE for district in model.districts)

    def query(self, target: Any, *, do: Do = None, given: Given = None, **options: Any) -> Any:  # type: ignore[override]
        """Answer a question under each posterior draw: see `SCM.query`."""
        if self._is_wide and isinstance(do, Mapping) and any(isinstance(law, Distribution) for law in do.values()):
            raise QueryError(
                "This posterior has too many response functions for a distribution in do. Weigh the actions in the "
                "target instead: 0.3 * Y(X=1) + 0.7 * Y(X=0)."
            )
        is_list = isinstance(target, list | tuple)
        plain = {name: value for name, value in do.items() if np.isscalar(value)} if isinstance(do, Mapping) else do
        for each in target if is_list else [target]:
            question = ask(each, plain, given, self._labels)
            # A bare variable is answered with its table of probabilities, which needs no order.
            self._labels.check(question.target, as_label=True)
            for event in question.events:
                self._labels.check(event)
        answers = super().query(target, do=do, given=given, **options)
        for answer in answers if isinstance(answers, list) else [answers]:
            answer.assumptions += self._notes
        return answers
