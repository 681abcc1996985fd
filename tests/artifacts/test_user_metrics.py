import numpy as np
import pytest

from recframe.artifacts.run_directory import RunDirectory
from recframe.artifacts.user_metrics import load_user_metrics, save_user_metrics
from recframe.errors import UserError


def test_rows_have_the_users_ids(tmp_path):
    run, values = RunDirectory(tmp_path), {"hr@1": np.array([1, 0], np.float32)}
    parts = {"valid": (np.array([], np.int32), {}), "test": (np.array([2, 0], np.int32), values)}
    save_user_metrics(run, ["007", "skipped", 'Zoë "Z"'], parts)
    assert load_user_metrics(run).to_pydict() == {"user": ['Zoë "Z"', "007"], "hr@1": [1, 0]}
    assert load_user_metrics(run, "valid").to_pydict() == {"user": []}


def test_an_old_file_needs_the_ids_and_a_damaged_one_is_refused(tmp_path):
    run = RunDirectory(tmp_path)
    np.savez(run.per_user, **{"test/users": [0], "test/hr@1": [1.0]})
    with pytest.raises(UserError, match="without user ids"):
        load_user_metrics(run)
    assert load_user_metrics(run, "test", lambda: ["u"]).to_pydict() == {"user": ["u"], "hr@1": [1]}
    run.per_user.write_text("damaged")
    with pytest.raises(UserError, match="Cannot read"):
        load_user_metrics(run)
