"""The tasks, by the names that commands and model files give them. Nothing here loads torch until asked."""

from importlib import import_module
from typing import Any, NamedTuple

from gatewise.errors import ModelFileError
from gatewise.extras import naming_extras
from gatewise.outputs import StrPath
from gatewise.runtime.modelfile import ModelFile
from gatewise.tasks import settings


class Task(NamedTuple):
    #: Also the name of its package.
    command: str
    #: Of its model files.
    kind: str
    class_name: str
    settings_type: type[settings.Settings]
    summary: str
    data: str

    @property
    def estimator_type(self) -> Any:
        return getattr(import_module(f"gatewise.tasks.{self.command}.estimator"), self.class_name)


TASKS = (
    Task(
        "classify",
        "classifier",
        "Classifier",
        settings.ClassifierSettings,
        "Learn labels for each text, sensor window, sound or row of a log.",
        "A table of texts, of sound files or of steps, a .ts file, or a folder with one for each class.",
    ),
    Task(
        "regress",
        "regressor",
        "Regressor",
        settings.RegressorSettings,
        "Learn numbers for each text or sequence, or for each step.",
        "A table of steps, of texts or of sound files, or a .ts file.",
    ),
    Task(
        "tag",
        "tagger",
        "Tagger",
        settings.TaggerSettings,
        "Learn a tag for each word.",
        "A CoNLL-U file, or a token and its tag on each line.",
    ),
    Task(
        "lm",
        "language_model",
        "LanguageModel",
        settings.LanguageModelSettings,
        "Learn to continue a text.",
        "A text file.",
    ),
    Task(
        "forecast",
        "forecaster",
        "Forecaster",
        settings.ForecasterSettings,
        "Learn to forecast one series or many, with quantiles.",
        "A long table, a single series, a table with a series in each row, or a .tsf file.",
    ),
    Task(
        "seq2seq",
        "seq2seq",
        "Seq2Seq",
        settings.Seq2SeqSettings,
        "Learn to turn one sequence into another.",
        "A table of sources and targets.",
    ),
    Task(
        "transcribe",
        "transcriber",
        "Transcriber",
        settings.TranscriberSettings,
        "Learn to turn speech into text.",
        "A table of sound files and transcripts.",
    ),
)


def load_estimator(path: StrPath, device: str = "cpu") -> Any:
    stored = ModelFile.read(path)
    kind = stored.kind
    for task in TASKS:
        if task.kind == kind:
            with naming_extras("serve"):
                return task.estimator_type().opened(stored, path, device)
    raise ModelFileError(f"{path} holds a model of kind {kind!r}, not one that `gatewise train` wrote")
