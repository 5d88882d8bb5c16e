"""Draws a PDF's facts as a graph, in graph.png: python examples/vision/graph.py [PDF]"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import networkx as nx
from asking import FILES, ask, record

words = {"type": "string", "pattern": "^[A-Za-z][A-Za-z ]{1,24}$"}
fact = record(subject=words, verb=words, object=words)
SCHEMA = record(facts={"type": "array", "items": fact, "minItems": 3, "maxItems": 16})

document = Path(sys.argv[1]) if sys.argv[1:] else FILES / "cluster.pdf"
question = "List every fact in this document as a subject, a verb and an object, in JSON."
graph = nx.DiGraph()
for fact in json.loads(ask([document], question, SCHEMA))["facts"]:
    print(*fact.values(), sep=" | ")
    ends = (fact[end].lower().removeprefix("the ") for end in ["subject", "object"])
    graph.add_edge(*ends, verb=fact["verb"])

plt.subplots(figsize=(8, 5), layout="constrained")
places = nx.spring_layout(graph.to_undirected(), seed=1, iterations=500)
nx.draw(graph, places, with_labels=True, node_color="#cfe3f5", node_size=2400, font_size=9)
nx.draw_networkx_edge_labels(graph, places, nx.get_edge_attributes(graph, "verb"), font_size=8)
plt.savefig("graph.png", dpi=100)
