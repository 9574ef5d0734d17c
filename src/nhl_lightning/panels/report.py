"""A run's results as HTML, for a notebook or a page, and as the files of a report."""

import io
from collections.abc import Mapping
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory

from nhl_lightning.panels.summary import summary
from nhl_lightning.panels.verdicts import verdicts_card
from nhl_lightning.results import Results
from nhl_lightning.results.markdown import as_html, embedded, rendered

# The policy keeps a link in a stranger's checkpoint from loading anything.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em }}
h4 {{ font-size: 1.2em; margin: 1.5em 0 0.5em }}
table {{ border-collapse: collapse; display: block; overflow-x: auto; margin: 1em 0 }}
th, td {{ border-bottom: 1px solid #ddd; padding: 0.25em 0.7em; text-align: left }}
td {{ white-space: nowrap }}
code {{ background: #f2f2f2; padding: 0 0.2em }}
</style>
<h1>{title}</h1>
{body}
</html>
"""
_DESCRIPTIONS = {
    "layers.png": "Each layer's verdict",
    "curves.png": "The curves",
    "kernels.png": "The kernels over time",
}


def results_html(results: Results) -> str:
    """The summary with the pictures, as HTML that needs no other file."""
    return _html(summary(results), _pictures(results, dpi=100))


def report_files(results: Results) -> dict[str, bytes | None]:
    """The content of each file by its name, and None for a picture that this run lacks."""
    history, text, pictures = results.history, summary(results), _pictures(results, dpi=150)
    title = escape(f"{history.name} at step {history.last_step or 0}")
    history.write_csv(table := io.StringIO(newline=""))
    return {
        "report.html": _PAGE.format(title=title, body=_html(text, pictures)).encode(),
        "history.csv": table.getvalue().encode(),
        "summary.md": f"{text}\n".encode(),
        "curves.pdf": rendered(history.plot(), "pdf") if history.tags else None,
        **{name: pictures.get(name) for name in _DESCRIPTIONS},
    }


def write_files(files: Mapping[str, bytes | None], folder: Path) -> list[Path]:
    """Write those that have content and delete the others. A full disk changes none of them."""
    contents = {name: content for name, content in files.items() if content is not None}
    with TemporaryDirectory(dir=folder) as drafts:
        for name, content in contents.items():
            Path(drafts, name).write_bytes(content)
        for name in files.keys() - contents.keys():
            (folder / name).unlink(missing_ok=True)
        return [Path(drafts, name).replace(folder / name) for name in contents]


def _pictures(results: Results, dpi: int) -> dict[str, bytes]:
    history, pictures = results.history, {}
    if (card := verdicts_card(results)) is not None:
        card.save(png := io.BytesIO(), "PNG")
        pictures["layers.png"] = png.getvalue()
    if history.tags:
        pictures["curves.png"] = rendered(history.plot(), dpi=dpi)
    if history.kept:
        pictures["kernels.png"] = rendered(history.plot_kernels(), dpi=100)
    return pictures


def _html(text: str, pictures: Mapping[str, bytes]) -> str:
    """The pictures stand after the summary's first section."""
    opening, heading, rest = text.partition("\n#### ")
    images = (embedded(png, _DESCRIPTIONS[name]) for name, png in pictures.items())
    return "\n".join([as_html(opening), *images, as_html(heading + rest)])
