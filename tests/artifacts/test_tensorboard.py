from tensorboard.plugins.hparams import metadata

import recframe


def test_hparams_has_no_experiment_to_hide_other_models_settings(cli, board):
    cli("train", "model=svd", "model.dim=8", "data.customers=100", "baselines=[]", "output=run")
    content = board("run").PluginTagToContent("hparams")
    assert metadata.EXPERIMENT_TAG not in content
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    selected_recency = recframe.load("run").metrics["settled"]["recency"]
    assert start.hparams["model.dim"].number_value == 8
    assert start.hparams["model.recency"].HasField("number_value")
    assert start.hparams["model.recency"].number_value == selected_recency
