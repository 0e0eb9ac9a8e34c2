"""Sharing makes a GPU wait for the host no more often than the default path does."""

from scripts.bench import waits


def test_passes_read_and_gather_no_more():
    reads, gathers = waits.reads_and_gathers(max_tokens_per_pass=100)
    default_reads, default_gathers = waits.reads_and_gathers()
    assert 0 < reads <= default_reads and 0 < gathers <= default_gathers


def test_decoding_runs_few_more_operators():
    assert waits.operators_for_a_token(shares=True) <= 1.1 * waits.operators_for_a_token(shares=False)


def test_no_more_graphs_are_compiled():
    options = {"gradient_checkpointing": False}
    assert 0 < waits.graphs(max_tokens_per_pass=4096, **options) <= waits.graphs(**options)
