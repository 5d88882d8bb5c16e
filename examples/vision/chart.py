"""Questions about a chart: python examples/vision/chart.py [IMAGE]"""

import sys
from pathlib import Path

from asking import FILES, ask

chart = Path(sys.argv[1]) if sys.argv[1:] else FILES / "chart.png"
for question in [
    "What is the title of the chart?",
    "Which bar is the tallest?",
    "What is the value of the shortest bar?",
]:
    print(question, ask([chart], question))
