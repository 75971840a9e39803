"""A host loads the model that is in the folder, or refuses it."""

import json
import shutil

import pytest
import transformers
from hdcc.runtime import HdccError
from hdcc.surrogate import load_host


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder(), tmp_path / "model")


@pytest.mark.parametrize(
    "head", ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", ""]
)
def test_a_checkpoint_with_another_head_is_refused(folder, host_name, head):
    getattr(transformers, f"AutoModel{head}").from_pretrained(folder).save_pretrained(folder)
    with pytest.raises(HdccError, match=f"is a Llama{head or 'Model'}, so it is not a causal"):
        load_host(str(folder), host_name)


def test_a_classifier_that_does_not_say_so_is_refused(folder, host_name):
    transformers.AutoModelForSequenceClassification.from_pretrained(folder).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": None}))
    with pytest.raises(HdccError, match=r"not a causal|not in model"):
        load_host(str(folder), host_name)
