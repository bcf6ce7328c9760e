"""Run under torchrun by `test_estimators.py`: trains every task, and stops and resumes one."""

import sys
from pathlib import Path

import pytest
from tasks.samples import RECIPES, untrained

from gatewise.training.distributed import is_first

# Only the first process needs a folder to write to.
folder = Path(sys.argv[1], "" if is_first() else "absent")
for name in RECIPES:
    model, data = untrained(name, epochs=1, dropout=0, batch_size=3, learning_rate=1e-4)
    model.fit(*(part[:40] if name != "steps" else part[:200] for part in data)).save(folder / name)

model, data = untrained("words", epochs=1)
model.fit(*data).save(folder / "unbroken")
# Only the second process runs out of time, and both must stop.
model.fit(*data, checkpoint=folder / "checkpoint", max_time=None if is_first() else 1e-6)
assert (model.history.stop, len(model.history.losses)) == ("max_time", 1)
model.fit(*data, checkpoint=folder / "checkpoint", resume=True).save(folder / "resumed")

model, data = untrained("text", epochs=1)
with pytest.raises(ValueError, match="process 1 has other seed"):
    model.fit(*data, seed=int(is_first()))
with pytest.raises(ValueError, match="process 1 has other data"):
    model.fit(*(part[is_first() :] for part in data))
