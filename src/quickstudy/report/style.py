"""The page's style sheet."""

STYLE = """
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
@media print {
  td + td { white-space: normal; }
  .scroll { overflow: visible; }
}
@media (max-width: 480px) {
  h2 { font-size: 23px; }
  th, td { padding-left: 8px; font-size: 12.5px; }
  .verdict { padding: 6px 12px; }
}
"""
