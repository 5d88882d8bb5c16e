"""`eval`, on local models, on our server, and on a stand-in whose answers are known."""

import json
import math
import re
import statistics
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from .common import complete, eval_figures, refusal
from .harness import FIXTURES, ROOT, TINY, run, serve

TEXT = ("--text", ROOT / "LICENSE", "--chunk-length=64", "--chunks=5")
QUESTIONS = [("Say 1234", "1,234"), ('Say "7", Zoë; please', "7"), ("Say 3", "4")]
GSM8K = [
    {"question": question, "answer": f"As told.\n#### {answer}"} for question, answer in QUESTIONS
]
LINES = "".join(json.dumps(it, ensure_ascii=False) + "\n" for it in GSM8K)
TSV = "".join(f"{question}\t{answer}\n" for question, answer in QUESTIONS)
CSV = 'Say B,1,2,3,4,B\n"Say C,\n""Zoë""",1,2,3,4,C\nSay A,1,2,3,4,D\n'


class Parrot(BaseHTTPRequestHandler):
    """A server whose model `apt` says what it is told to, while `dull` says 4. The first chat
    request gets a 429."""

    def log_message(self, *_):
        pass

    def send(self, status, reply):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_GET(self):
        self.send(200, {"data": [{"id": "apt"}, {"id": "dull"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != "Bearer key":
            return self.send(401, {"error": {"message": "wrong key"}})
        if "messages" not in body:
            return self.send(200, {"choices": [{"text": "", "logprobs": None}]})
        self.server.prompts.append(prompt := body["messages"][0]["content"])
        if len(self.server.prompts) == 1:
            return self.send(429, {})
        place = re.search(r"What is the code for the (\w+)", prompt)
        said = re.search(rf"{place[1]} is (\d+)" if place else r'Say "?(\w+)', prompt)[1]
        text = f"In 2 steps.\nAnswer: {said if body['model'] == 'apt' else 4}"
        self.send(200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})


@pytest.fixture(scope="module")
def parrot():
    with ThreadingHTTPServer(("127.0.0.1", 0), Parrot) as server:
        server.prompts, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.flags = ("--url", server.url, "--api-key=key")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def saved(folder, text, encoding="utf-8"):
    (folder / "file").write_bytes(text.encode(encoding))
    return folder / "file"


@pytest.mark.parametrize(
    "name",
    ["granitemoe-bf16", "pt-moe-norms", "shared-kv"]
    + [
        f"families/{it}"
        for it in ["qwen3_next", "deepseek_v4", "gemma4_text", "glm_moe_dsa", "qwen4_exp"]
    ],
)
def test_perplexity_is_that_of_the_served_model(name):
    found = eval_figures("--model", FIXTURES / name, *TEXT)["text", "perplexity"]
    with serve(FIXTURES / name) as node:
        node.ready()
        body = {"prompt": TEXT[1].read_text()[:2000]}
        tokens = node.client().post(f"{node.url}/tokenize", body=body, cast_to=object)["tokens"]
        start = node.client().post(f"{node.url}/tokenize", body={"prompt": ""}, cast_to=object)[
            "tokens"
        ]
        chunks = [start + tokens[at + len(start) : at + 64] for at in range(0, 5 * 64, 64)]
        scored = [complete(node, chunk, max_tokens=0, echo=True).logprobs for chunk in chunks]
    losses = [-statistics.mean(it.token_logprobs[33:]) for it in scored]
    # The factor is Student's t with four degrees of freedom.
    mean, half = statistics.mean(losses), 2.776445 * statistics.stdev(losses) / 5**0.5
    assert (found["value"], found["count"]) == (pytest.approx(math.exp(mean), 1e-5), 5 * 31)
    assert found["interval"] == pytest.approx([math.exp(mean - half), math.exp(mean + half)], 1e-4)


def test_a_url_gives_nearly_the_figures_of_a_local_model(tiny):
    against = ("--reference", TINY, "--reference-weights=q4", *TEXT)
    whole, listed = (
        eval_figures("--model", TINY, *against),
        eval_figures("--url", tiny.url, *against),
    )
    for measure in ["perplexity", "reference perplexity", "same top token"]:
        assert listed["text", measure]["value"] == pytest.approx(
            whole["text", measure]["value"], 1e-4
        )
    exact, bound = whole["text", "KL"]["value"], listed["text", "KL over listed tokens"]["value"]
    assert exact / 4 < bound < exact
    same = eval_figures("--model", TINY, "--reference", tiny.url, *TEXT)
    assert same["text", "KL over listed tokens"]["value"] == 0
    assert same["text", "same top token"]["value"] == 1


@pytest.mark.parametrize(
    ("task", "text", "encoding"),
    [
        ("gsm8k", LINES, "utf-8"),
        ("gsm8k", LINES.replace("}\n", "}\r\n\r\n").strip(), "utf-8-sig"),
        ("gsm8k", json.dumps(GSM8K, indent=2), "utf-16"),
        ("mgsm", TSV, "utf-8"),
        ("mgsm", f"Question\tAnswer\n\t\n{TSV}".replace("\n", "\t\r\n"), "utf-16"),
        ("mmlu", CSV, "utf-8"),
        ("mmlu", f"question,A,B,C,D,answer\n{CSV}".replace(",", ";"), "utf-8-sig"),
        ("mmlu", f"Frage,W,X,Y,Z,Answer\n{CSV}", "utf-8"),
        ("mgsm", f"Problems of May\n\nQuestion\tAnswer\n{TSV}Question\tAnswer\n", "utf-8"),
        (
            "mgsm",
            "id\tanswer_number\tquestion\tanswer\n"
            + "".join(f"9\t{answer}\t{question}\tAs told.\n" for question, answer in QUESTIONS),
            "utf-8",
        ),
    ],
)
def test_files_as_people_save_them(parrot, task, text, encoding, tmp_path):
    found = eval_figures(*parrot.flags, f"--{task}", saved(tmp_path, text, encoding))[
        f"{task} file", "accuracy"
    ]
    assert (found["value"], found["count"]) == (2 / 3, 3)
    assert found["interval"] == pytest.approx([0.2077, 0.9385], abs=1e-4)
    assert any("Zoë" in prompt for prompt in parrot.prompts[-3:])


@pytest.mark.parametrize(
    ("task", "text", "encoding", "named"),
    [
        ("gsm8k", LINES + '\n{"question": "?"}', "utf-8", 'line 5: it has no "answer"'),
        ("gsm8k", '{"question": "?", "ans\n' + LINES, "utf-8", "line 1: "),
        ("gsm8k", LINES, "latin-1", "line 2: this is not UTF-8"),
        (
            "mgsm",
            TSV + "\n\nHow many?\tmany\n",
            "utf-8",
            'line 6: the answer "many" is not a number',
        ),
        ("mgsm", '"Say 1\t1\nSay "2\t2\n', "utf-8", "line 1: a quotation mark"),
        ("mmlu", CSV + "Which?,1,2,3,A\n", "utf-8", "line 5: expected 6 fields"),
        ("mmlu", "Which?,1,2,3,4,E\n" + CSV, "utf-8", 'line 1: the answer "E"'),
        ("mmlu", '"Q1,1,2,3,4,A\nQ2,1,2,3,4,B\n"Q3",1,2,3,4,C\n', "utf-8", "line 1: a quotation"),
        (
            "mmlu",
            "0,Which?,1,2,3,4,A\n",
            "utf-8",
            "line 1: expected 6 fields (question, four choices, answer), found 7",
        ),
        ("gsm8k", json.dumps([*GSM8K, {}], indent=2), "utf-8", 'line 14: it has no "question"'),
        ("mgsm", TSV + "Total\t1245\n", "utf-8", 'line 4: "Total" is no question'),
        ("mgsm", "合計\t0\n" + TSV, "utf-8", 'line 1: "合計" is no question'),
        ("mmlu", "\n", "utf-8", "it has no problems"),
    ],
)
def test_a_line_that_cannot_be_read_is_named(task, text, encoding, named, tmp_path):
    path = saved(tmp_path, text, encoding)
    assert f"{path}: {named}" in refusal("eval", "--model", TINY, f"--{task}", path)


@pytest.mark.parametrize(
    "text",
    [
        "answer,D,C,B,A,question\nB,4,3,2,1,Say B\n",
        ",Subject,Option B,option_a,Choice C,(D),Question,Correct answer\n0,x,2,1,3,4,Say B,B\n",
        "Frage,D,C,B,A,answer\nSay B,4,3,2,1,B\n",
    ],
)
def test_columns_are_found_by_the_header(parrot, text, tmp_path):
    found = eval_figures(*parrot.flags, "--mmlu", saved(tmp_path, text))["mmlu file", "accuracy"]
    assert (found["value"], found["count"]) == (1, 1)
    assert parrot.prompts[-1].startswith("Say B\nA. 1\nB. 2\nC. 3\nD. 4\n")


def test_a_paired_difference_and_a_limit_over_a_folder(parrot, tmp_path):
    against = ("--reference", parrot.url, "--reference-model=dull", "--reference-key=key")
    found = eval_figures(*parrot.flags, *against, "--mgsm", saved(tmp_path, TSV))
    assert found["mgsm file", "reference accuracy"]["value"] == 1 / 3
    assert found["mgsm file", "paired difference"]["value"] == 1 / 3
    (tmp_path / "a.csv").write_text("Say A,1,2,3,4,A\n" * 10)
    (tmp_path / "b.csv").write_text("Say A,1,2,3,4,B\n" * 10)
    found = eval_figures(*parrot.flags, "--mmlu", tmp_path, "--limit=4")[
        f"mmlu {tmp_path.name}", "accuracy"
    ]
    assert (found["value"], found["count"]) == (0.5, 4)


def test_retrieval_hides_numbers_at_all_depths(parrot):
    flags = ("--retrieval", TEXT[1], "--retrieval-tokens=2000", "--limit=4", "--streams=1")
    assert eval_figures(*parrot.flags, *flags)["retrieval 2000", "accuracy"]["value"] == 1
    depths = [
        it.index(re.findall(r"code for the \w+", it)[-1]) / len(it) for it in parrot.prompts[-4:]
    ]
    assert depths == pytest.approx([1 / 8, 3 / 8, 5 / 8, 7 / 8], abs=0.05)
    assert (
        eval_figures(*parrot.flags, "--model=dull", *flags)["retrieval 2000", "accuracy"]["value"]
        == 0
    )


def test_a_local_model_answers_problems(tmp_path):
    result = run(
        "eval",
        "--model",
        TINY,
        "--reference",
        TINY,
        "--gsm8k",
        saved(tmp_path, LINES),
        "--max-tokens=3",
    )
    assert re.search(r"gsm8k file +cut off +1.0000 +0.4385 to 1.0000 +3", result.stdout), result
    assert "paired difference" in result.stdout


def test_a_late_failure_keeps_the_figures_so_far(parrot, tmp_path):
    against = ("--reference", parrot.url, "--reference-model=dull")
    result = run("eval", *parrot.flags, *against, "--mgsm", saved(tmp_path, TSV))
    assert result.returncode == 1 and "wrong key" in result.stderr and "0.6667" in result.stdout


def test_what_goes_wrong_is_named(parrot, tiny, tmp_path):
    short = saved(tmp_path, "Too short.")
    assert "401 Unauthorized: wrong key" in refusal("eval", "--url", parrot.url, *TEXT)
    assert "no logprobs for a prompt" in refusal("eval", *parrot.flags, *TEXT)
    for subject in [("--url", tiny.url), ("--model", TINY)]:
        assert "less than one chunk" in refusal("eval", *subject, "--text", short)
    assert "and it has 10" in refusal("eval", "--model", TINY, "--retrieval", short)
    assert "too little memory" in refusal(
        "eval", "--model", TINY, "--memory=1KB", "--mgsm", saved(tmp_path, TSV)
    )
