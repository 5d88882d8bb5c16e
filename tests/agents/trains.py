"""An MCP server with a timetable and a camera: python trains.py PICTURE"""

import sys

from mcp.server.mcpserver import Image, MCPServer


def next_train(city: str) -> str:
    """The time of the next train to a city."""
    return f"The next train to {city} leaves at 14:32."


def screenshot() -> Image:
    """A picture of the departure board."""
    return Image(path=sys.argv[1])


if __name__ == "__main__":
    server = MCPServer("trains")
    for tool in (next_train, screenshot):
        server.add_tool(tool)
    server.run()
