"""The SCM that a study's posterior comes back as."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl_cf.language.question import Given, ask
from ppl_cf.language.states import SpeltStates
from ppl_cf.scm import SCM, Do
from ppl_cf.study.labels import Levels, StudyVocabulary
from ppl_cf.study.posterior.response_model import ResponseModel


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

    def query(self, target: Any, *, do: Do = None, given: Given = None, **options: Any) -> Any:  # type: ignore[override]
        """Answer a question under each posterior draw: see `SCM.query`."""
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
