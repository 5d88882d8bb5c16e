"""An itinerary from pictures of tickets: python examples/vision/itinerary.py [IMAGE...]"""

import json
import sys
from pathlib import Path

from asking import FILES, ask, record

city = {"type": "string", "pattern": "^[A-Z][A-Za-z ]{1,24}$"}
date = {"type": "string", "format": "date"}
time = {"type": "string", "pattern": "^[0-2][0-9]:[0-5][0-9]$"}
LEG = record(**{"from": city, "to": city, "date": date, "departure": time})

tickets = [Path(name) for name in sys.argv[1:]] or sorted(FILES.glob("ticket-*.png"))
# A model this small mixes up the tickets of one request.
legs = [json.loads(ask([ticket], "Write this ticket as JSON.", LEG)) for ticket in tickets]
for leg in sorted(legs, key=lambda leg: (leg["date"], leg["departure"])):
    print(f"{leg['date']} {leg['departure']}  {leg['from']} to {leg['to']}")
