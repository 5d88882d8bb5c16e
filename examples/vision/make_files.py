"""Makes the examples' files, whose figures and companies are invented."""

import matplotlib.pyplot as plt
from asking import FILES
from PIL import Image, ImageDraw, ImageFont
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import Flowable, Paragraph, SimpleDocTemplate

TICKETS = [
    ("Vienna", "Prague", "2027-05-06", "14:10"),
    ("Zurich", "Munich", "2027-05-02", "09:33"),
    ("Munich", "Vienna", "2027-05-04", "11:28"),
]
DOCUMENTS = {
    "contract": [
        "Wagon Lease Agreement",
        "This agreement was signed on 12 January 2027 between Example Wagons Ltd (the Lessor) and "
        "Sample Freight GmbH (the Lessee).",
        "<b>1. Term.</b> The lease starts on 1 March 2027 and ends on 28 February 2030.",
        "<b>2. Rent.</b> The Lessee pays 18,000 euros a month for twelve wagons.",
        "<b>3. Maintenance.</b> The Lessor inspects every wagon twice a year at its own cost.",
        "<b>4. Termination.</b> Either party may end the lease with 90 days of written notice.",
    ],
    "cluster": [
        "How a cluster works",
        "Clients call the router. The router chooses tracks. The router writes the placement. "
        "Tracks run attention. Tracks call expert nodes. Expert nodes hold shards. "
        "Expert nodes follow the placement. Prometheus scrapes the router.",
    ],
}

FILES.mkdir(exist_ok=True)
figure, axes = plt.subplots(figsize=(8, 3.9), layout="constrained")
axes.bar_label(axes.bar(["Grain", "Steel", "Timber", "Cars"], [310, 540, 120, 260]))
axes.set(title="Freight by cargo", ylabel="Wagons", ylim=(0, 600))
figure.savefig(FILES / "chart.png", dpi=110)

for number, (start, end, date, time) in enumerate(TICKETS, 1):
    ticket = Image.new("RGB", (1000, 240), "#fdf6e3")
    columns = [f"From: {start}\nTo: {end}", f"Date: {date}\nDeparture: {time}"]
    for left, text in zip([40, 540], columns, strict=True):
        ImageDraw.Draw(ticket).text(
            (left, 55), text, "black", ImageFont.load_default(48), spacing=20
        )
    ticket.save(FILES / f"ticket-{number}.png", optimize=True)

styles = getSampleStyleSheet()
for name, (title, *paragraphs) in DOCUMENTS.items():
    story: list[Flowable] = [Paragraph(title, styles["Title"])]
    story += [Paragraph(text, styles["BodyText"]) for text in paragraphs]
    SimpleDocTemplate(str(FILES / f"{name}.pdf"), invariant=True).build(story)
