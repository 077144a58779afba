"""Compile `program.py` for an H100, and keep XLA's text: `JAX_PLATFORMS=cpu python write.py`.

It needs the cuda13 extra, and no GPU. Run it after any edit that moves a line of the program.
"""

from pathlib import Path
from unittest import mock

import jax
from program import program

import jaxsafe
from jaxsafe._internals import hlo

HERE = Path(__file__).parent
PACKAGES = "/venv/lib/python3.13/site-packages"
NEUTRAL_PATHS = {
    str(HERE): "/project",
    str(Path(jaxsafe.__file__).parent): f"{PACKAGES}/jaxsafe",
    str(Path(jax.__file__).parents[1]): PACKAGES,
}

with (
    mock.patch.object(hlo, "Module", wraps=hlo.Module) as module,
    mock.patch.object(hlo, "in_cuda_graphs", wraps=hlo.in_cuda_graphs) as graphs,
):
    jaxsafe.preview(program, jax.ShapeDtypeStruct((1024,), "float32"), wrt=None)

texts = *module.call_args.args, *graphs.call_args.args
for name, text in zip(("hlo.txt", "thunks.txt", "thunk_names.txt"), texts, strict=True):
    for real, neutral in NEUTRAL_PATHS.items():
        text = text.replace(real, neutral)
    (HERE / name).write_text(text, "utf-8")
