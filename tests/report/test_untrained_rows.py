"""Each model that cells started from has a baseline row, which says how it differs."""

from lexp.report.entries import collapse_seeds, untrained_rows
from lexp.sweep.stored_runs import load_runs
from support.results import spec_of, write_cell


def test_models_that_differ_only_in_their_new_tokens_have_a_labelled_row_each(tmp_path):
    for changes in ({}, {"adapter": "earlier"}, {"new_tokens": ["<a>"]}, {"new_tokens": ["<b>"]}):
        write_cell(
            tmp_path, marks=[1], record={"spec": spec_of("lora") | {"model": spec_of("lora")["model"] | changes}}
        )
    labels = [row.label for row in untrained_rows(collapse_seeds(load_runs([tmp_path])[0]))]
    assert labels == ["untrained", "untrained model.new_tokens=['<a>']", "untrained model.new_tokens=['<b>']"]
