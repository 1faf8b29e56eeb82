"""Real models, against what an H100 measured (torch 2.11, AdamW)."""

import importlib

import pytest
import transformers


@pytest.fixture(scope="module", autouse=True)
def transformers_imported_once():
    importlib.import_module("transformers.modeling_utils")


@pytest.mark.parametrize(
    ("model", "inputs", "peak_mib", "device_mib"),
    [
        ("BertForMaskedLM(BertConfig())", "dict(input_ids=(ids := labels(64, 128)), labels=ids)", 7078, 9492),
        (
            "ResNetForImageClassification(ResNetConfig(num_labels=1000))",
            "dict(pixel_values=batch(256, 3, 224, 224), labels=labels(256))",
            11354,
            14942,
        ),
    ],
)
def test_the_figures_match_an_h100(run, model, inputs, peak_mib, device_mib):
    result = run(f"""
        from transformers import BertConfig, BertForMaskedLM, ResNetConfig, ResNetForImageClassification
        labels = lambda *size: torch.randint(0, 10, size, device="cuda")
        model, inputs = {model}.cuda(), {inputs}
        train(model, torch.autocast("cuda", torch.bfloat16)(lambda: model(**inputs).loss))
    """)
    assert result["peakMiB"] == pytest.approx(peak_mib, rel=0.02)
    assert device_mib <= result["reserveMiB"] <= 1.2 * device_mib


def test_trainer_fine_tunes_local_weights_and_saves_nothing(run, tmp_path):
    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    transformers.LlamaForCausalLM(config).save_pretrained("weights")
    result = run("""
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
        ids = torch.arange(512)
        arguments = TrainingArguments("out", bf16=True, save_steps=1, logging_steps=1, per_device_train_batch_size=8)
        model = AutoModelForCausalLM.from_pretrained("weights")
        Trainer(model, arguments, train_dataset=[dict(input_ids=ids, labels=ids)] * 100).train()
    """)
    logits_mib = 8 * 512 * config.vocab_size * 4 / 2**20
    assert 3 * logits_mib < result["peakMiB"] < 5 * logits_mib
    assert not (tmp_path / "out").exists()
