"""A contract's parties, dates and clauses as JSON: python examples/vision/contract.py [PDF]"""

import json
import sys
from pathlib import Path

import jsonschema
from asking import FILES, ask, record

text, date = {"type": "string", "maxLength": 200}, {"type": "string", "format": "date"}
SCHEMA = record(
    parties={"type": "array", "items": record(name=text, role=text), "maxItems": 6},
    signing_date=date,
    start_date=date,
    end_date=date,
    clauses={"type": "array", "items": record(heading=text, summary=text), "maxItems": 12},
)

contract = Path(sys.argv[1]) if sys.argv[1:] else FILES / "contract.pdf"
question = (
    "Give this contract's parties, its dates, and each numbered clause in brief, as JSON. "
    "Write dates as YYYY-MM-DD."
)
found = json.loads(ask([contract], question, SCHEMA))
jsonschema.validate(found, SCHEMA, format_checker=jsonschema.FormatChecker())
for name, value in found.items():
    print(f"{name}:", *(value if isinstance(value, list) else [value]), sep="\n  ")
