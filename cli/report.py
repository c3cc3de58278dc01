"""`matinee report`."""

import sys
import warnings

from .flags import Parser


def main(arguments: list[str]) -> None:
    parser = Parser("report", usage="%(prog)s DIR... --out FILE.html [flags]")
    parser.add_argument("folders", metavar="DIR", nargs="+", help="a run, or a folder of runs")
    parser.add_argument("--out", metavar="FILE.html", required=True, help="the page to write")
    parser.add_argument("--csv", metavar="FILE.csv", help="also write a table with a row per seed")
    parser.add_argument("--figures", metavar="DIR", help="also write each figure there as a PDF")
    flags = parser.read(arguments)

    from ..training import write_report

    with warnings.catch_warnings(record=True) as caught:
        paths = write_report(**flags)
    for warning in caught:
        print(f"matinee: {warning.message}", file=sys.stderr)
    for path in paths:
        print(f"Wrote {path}")
