"""A small agent, which calls tools until the model can answer: python examples/agent.py"""

import argparse
import json
from typing import Any

import openai
import pydantic

TRAINS = {"bern": "14:32 from platform 7", "basel": "14:59 from platform 3"}
MOST_TURNS = 5


class NextTrain(pydantic.BaseModel):
    """Gives the departure of the next train to a city."""

    city: str

    def run(self) -> dict[str, str]:
        return {"departure": TRAINS.get(self.city.lower(), "there is none")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="When is the next train to Bern?")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--key", default="none")
    parser.add_argument("--temperature", type=float, help="default: the checkpoint's")
    options = parser.parse_args()
    client = openai.OpenAI(base_url=f"{options.url}/v1", api_key=options.key)
    model = client.models.list().data[0].id
    # The helper makes the tool strict, so its arguments always fit the class.
    tools = [openai.pydantic_function_tool(NextTrain, name="next_train")]

    messages: list[Any] = [{"role": "user", "content": options.question}]
    for _ in range(MOST_TURNS):
        answer = client.chat.completions.create(
            model=model, messages=messages, tools=tools, temperature=options.temperature
        )
        message = answer.choices[0].message
        messages.append(message)
        if not message.tool_calls:
            print(message.content)
            return
        for call in message.tool_calls:
            assert call.type == "function"
            result = json.dumps(NextTrain.model_validate_json(call.function.arguments).run())
            print(f"{call.function.name}({call.function.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise SystemExit(f"no answer after {MOST_TURNS} turns")


if __name__ == "__main__":
    main()
