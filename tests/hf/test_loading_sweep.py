"""Opens a small model of every type that Transformers has, and compares it with Transformers' own loading."""

import pytest
import torch

from fusedtp.checkpoint.stored_tensors import StoredTensor
from fusedtp.hf.pretrained import opening
from fusedtp.tools.check import small_models

from support.families import MOST_PARAMETERS, TYPES, classes, configured

pytestmark = [pytest.mark.soak, pytest.mark.cpu]


@pytest.mark.parametrize("family", [family for family in TYPES if classes(family)])
def test_no_weight_is_read_and_all_equal_those_of_transformers(family, tmp_path):
    kind = classes(family)[0]
    try:
        small_models.small_model(configured(family), kind, MOST_PARAMETERS).bfloat16().save_pretrained(tmp_path)
        dense, info = kind.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    except Exception as error:
        pytest.skip(f"Transformers does not build, save and load it: {error!r:.100}")
    if any(info.values()):
        pytest.skip("Transformers does not load what it saved")
    if family == "chinese_clip":
        pytest.skip("Transformers overwrites the padding row that it has loaded, and we keep the file's")
    model = opening.open_model(str(tmp_path), kind, True, {"dtype": torch.float32}, reports=False).model
    unsaved = dense._keys_to_ignore_on_save or ()
    for listing in ("named_parameters", "named_buffers"):
        ours, theirs = dict(getattr(model, listing)()), dict(getattr(dense, listing)())
        assert list(ours) == list(theirs)
        for name, tensor in ours.items():
            assert isinstance(tensor, StoredTensor) or listing == "named_buffers" or name in unsaved, name
            actual = tensor.whole() if isinstance(tensor, StoredTensor) else tensor
            torch.testing.assert_close(actual, theirs[name].detach(), rtol=0, atol=0, equal_nan=True, msg=name)
