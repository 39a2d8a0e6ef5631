"""The whole page, and the file that holds it."""

import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from quickstudy.core.errors import InputError
from quickstudy.report.markup import tag
from quickstudy.report.overviews import comparison_article, side_by_side
from quickstudy.report.run_article import run_article
from quickstudy.report.style import STYLE
from quickstudy.report.subjects import Compared, Run
from quickstudy.storage.files import write_atomically

_OPENING = "<!doctype html>\n<!-- quickstudy report -->\n"
_NO_NETWORK = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(subjects: Sequence[Run | Compared]) -> str:
    articles = side_by_side([each for each in subjects if isinstance(each, Run)])
    for subject in subjects:
        if isinstance(subject, Run):
            articles.append(run_article(subject))
        else:
            articles += [comparison_article(subject), *map(run_article, subject.featured())]
    links = []
    for number, article in enumerate(articles, 1):
        article.set("id", f"part-{number}")
        folder = article.findtext("p", "").partition(" · ")[0]
        link = tag("a", article.findtext("h2"), href=f"#part-{number}")
        links.append(tag("li", link, tag("span", f" {folder}")))
    contents = tag("nav", tag("ol", *links)) if len(links) > 1 else None
    return document(articles, contents)


def document(articles: Sequence[Element], contents: Element | None = None) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_NO_NETWORK),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{articles[0].findtext('h2')} · quickstudy"),
        tag("link", rel="icon", href="data:,"),  # or a browser would ask a server for one
        tag("style", STYLE),
    )
    body = tag("body", tag("main", tag("h1", "quickstudy report"), contents, *articles))
    return _OPENING + tostring(tag("html", head, body, lang="en"), "unicode", method="html") + "\n"


def require_writable(file: Path) -> None:
    """Only an earlier report is ever replaced."""
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError("A report is an HTML file. Give --out a name that ends in .html.")
    try:
        if file.exists() and not _is_report(file):
            raise InputError(
                f"{file} is not a report, and is never overwritten. Give another file with --out."
            )
        folder = next(each for each in file.absolute().parents if each.exists())
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Give another --out.") from error
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InputError(f"Cannot write in {folder}. Give a file elsewhere with --out.")


def write_page(file: Path, text: str) -> None:
    require_writable(file)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, text.encode(errors="backslashreplace"))  # a path need not be Unicode


def _is_report(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open(encoding="utf-8", errors="replace") as opened:
        return opened.read(len(_OPENING)) == _OPENING
