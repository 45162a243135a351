"""Checks statements, one per line, against Couchbase's SQL++ grammar.

Reads the files in the arguments, or standard input.
"""

import fileinput
import sys

from lark.exceptions import LarkError
from lark_sqlpp import parse_sqlpp  # type: ignore[import-untyped]


def find_syntax_error(statement: str) -> str | None:
    try:
        parse_sqlpp(statement)
    except LarkError as error:
        return str(error).strip().splitlines()[0]
    return None


def main() -> int:
    if find_syntax_error("SELECT RAW FROM WHERE ]") is None:
        sys.exit("the grammar accepts an invalid statement, so this check is meaningless")
    with fileinput.input() as lines:
        statements = [line.strip() for line in lines if line.strip()]
    if not statements:
        sys.exit("no statements were given")
    rejected_count = 0
    for statement in statements:
        if reason := find_syntax_error(statement):
            rejected_count += 1
            print(f"rejected: {statement}\n  {reason}", file=sys.stderr)
    accepted_count = len(statements) - rejected_count
    print(f"the grammar accepts {accepted_count} of {len(statements)}")
    return 1 if rejected_count else 0


if __name__ == "__main__":
    sys.exit(main())
