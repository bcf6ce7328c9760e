"""scikit-learn's conventions for an estimator's parameters.

Nothing here needs scikit-learn to be installed.
"""

import inspect
from dataclasses import fields
from typing import Any, ClassVar, Generic, Self, TypeVar

from gatewise.tasks.settings import Settings

SettingsT = TypeVar("SettingsT", bound=Settings)


class Configurable(Generic[SettingsT]):
    """Keeps the options as they were given, which `sklearn.clone` expects, and checked, as `_asked`."""

    settings_type: ClassVar[type[Settings]]
    #: "classifier" or "regressor", for scikit-learn's choice of folds and scorers.
    estimator_type: ClassVar[str | None] = None

    def __init__(self, **options: Any) -> None:
        self._asked: SettingsT = self.settings_type().changed(options)  # type: ignore[assignment]
        self._options = options

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Every option that the constructor takes, with its value. `deep` changes nothing.

        Example:
            twin = gatewise.Tagger(**model.get_params())
        """
        defaults = {each.name: each.default for each in fields(self.settings_type)}
        own = {name: getattr(self, name) for name in self._own_parameters() if hasattr(self, name)}
        return defaults | self._options | own

    def set_params(self, **options: Any) -> Self:
        """Changes `options` for the next `fit`, and returns the model. What it has learnt stays until then.

        Example:
            model.set_params(hidden_size=32).fit(data)
        """
        own = {name: options.pop(name) for name in self._own_parameters() if name in options}
        Configurable.__init__(self, **self._options | options)
        vars(self).update(own)
        return self

    def _own_parameters(self) -> list[str]:
        """Those that a subclass's constructor adds."""
        _, *declared = inspect.signature(type(self).__init__).parameters.values()
        names = [each.name for each in declared if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        return [name for name in names if not hasattr(self.settings_type, name)]

    def __repr__(self) -> str:
        changed = {name: v for name, v in vars(self._asked).items() if v != getattr(self.settings_type, name)}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in changed.items())})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

        kind = self.estimator_type
        return Tags(
            estimator_type=kind,
            target_tags=TargetTags(required=False, multi_output=True),
            classifier_tags=ClassifierTags(multi_label=True) if kind == "classifier" else None,
            regressor_tags=RegressorTags() if kind == "regressor" else None,
            input_tags=InputTags(one_d_array=True, three_d_array=True, string=True, allow_nan=True),
        )
