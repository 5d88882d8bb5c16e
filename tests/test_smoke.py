"""The smoke test of `scripts/test --quick`, which installs only pytest and the API's clients."""

from .accuracy import logprob_errors
from .common import answer, reference
from .harness import TINY, serve
from .test_accuracy import TINY_BOUNDS


def test_one_process_and_expert_nodes_agree_with_transformers_and_each_other():
    expected, answers = reference(TINY.name), []
    for expert_nodes in [0, 2]:
        with serve(TINY, "--weights=bf16", "--expert-nodes", expert_nodes) as node:
            assert logprob_errors(node.ready(), expected).are_within(TINY_BOUNDS["bf16"])
            answers.append(answer(node))
            if expert_nodes:
                assert node.metric("dispatch_sent_bytes_total") > 0
            node.stop()
    assert answers[0] == answers[1]
