"""The whole page with its style sheet, and the file that holds it."""

import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from quickstudy.core.errors import InputError
from quickstudy.core.files import write_atomically
from quickstudy.report.markup import tag
from quickstudy.report.overviews import comparison_article, side_by_side
from quickstudy.report.run_article import run_article
from quickstudy.report.subjects import Compared, Run

_STYLE = """
:root { color-scheme: light dark; --page: #fff; --text: #1f2328; --soft: #59636e;
  --rule: #d8dee4; --panel: #f6f8fa; --link: #0969da; }
@media screen and (prefers-color-scheme: dark) {
  :root { --page: #0d1117; --text: #e6edf3; --soft: #9ba5b0; --rule: #30363d; --panel: #161b22;
    --link: #58a6ff; }
}
* { box-sizing: border-box; print-color-adjust: exact; }
body { margin: 0; background: var(--page); color: var(--text); overflow-wrap: anywhere;
  font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 1080px; margin: auto; padding: 28px 16px 64px; }
h1 { margin: 0; font-size: 13px; letter-spacing: .08em; text-transform: uppercase;
  color: var(--soft); }
h2 { margin: 6px 0 0; font-size: 28px; line-height: 1.2; }
h3 { margin: 36px 0 12px; padding-bottom: 6px; border-bottom: 1px solid var(--rule);
  font-size: 19px; }
h4 { margin: 0 0 6px; font-size: 14px; }
section > h4 { margin-top: 20px; }
h3, h4 { break-after: avoid; }
p { margin: 8px 0; }
a { color: var(--link); }
nav ol { margin: 8px 0 28px; padding-left: 28px; }
article + article { margin-top: 56px; padding-top: 28px; border-top: 3px solid var(--rule); }
.facts, .note, figcaption, nav span, dt, th, svg { color: var(--soft); }
.note, figcaption, .legend, table, dl { font-size: 13.5px; }
.reason, dd { white-space: pre-wrap; }
.verdict { margin-top: 20px; padding: 10px 18px; border-left: 5px solid #848d97;
  border-radius: 6px; background: var(--panel); }
.verdict > p:first-child { font-size: 19px; }
.verdict ul { margin: 4px 0 8px; padding-left: 20px; }
.good { border-color: #1f9d6b; background: #1f9d6b14; }
.bad { border-color: #dd7d12; background: #dd7d1214; }
.grid { display: grid; gap: 24px 32px; margin: 16px 0; align-items: start;
  grid-template-columns: repeat(auto-fill, minmax(min(var(--least), 100%), 1fr)); }
.wide, .single { --least: 400px; }
.medium { --least: 300px; }
.settings { --least: 230px; }
.small { --least: max(130px, 22%); gap: 16px; }
.single svg { max-width: 400px; }
.with-table > .scroll:nth-child(odd) { grid-column: 1 / -1; }
figure { margin: 0; break-inside: avoid; }
svg { display: block; width: 100%; max-width: 540px; overflow: visible; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; margin: 6px 0; padding: 0;
  list-style: none; }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px;
  border-radius: 3px; }
.bar { display: flex; gap: 2px; height: 22px; border-radius: 6px; overflow: hidden; }
.scroll { overflow-x: auto; margin: 8px 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal; }
.grid table { width: 100%; }
th, td { padding: 5px 0 5px 16px; border-bottom: 1px solid var(--rule); text-align: right; }
th { font-weight: 500; vertical-align: bottom; }
td + td { white-space: nowrap; }
th:first-child, td:first-child { padding-left: 0; text-align: left; }
code { font: 13px/1.6 ui-monospace, monospace; }
p code, li code { padding: 1px 5px; border-radius: 4px; background: #848d9726; }
pre { padding: 12px 16px; border-radius: 6px; background: var(--panel); overflow-x: auto;
  user-select: all; }
dl { margin: 0; }
dl div { display: flex; flex-wrap: wrap; gap: 0 12px; padding: 2px 0;
  border-bottom: 1px solid var(--rule); }
dd { margin: 0 0 0 auto; text-align: right; }
.sheet td + td { white-space: normal; }
@media print {
  td + td { white-space: normal; }
  .scroll { overflow: visible; }
  h3, h4, h3 + p, h4 + p, .legend { break-after: avoid; }
  .sheet, tr { break-inside: avoid; }
}
@media (max-width: 480px) {
  h2 { font-size: 23px; }
  th, td { padding-left: 8px; font-size: 12.5px; }
  .verdict { padding: 6px 12px; }
}
"""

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
        tag("style", _STYLE),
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
