"""Pretrained encoders. The reference is transformers, with tiny random models and two real ones."""

import json
import subprocess
import sys

import numpy as np
import pytest

import lodflow as lf

pytest.importorskip("safetensors")
pytest.importorskip("tokenizers")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from lodflow.encoders import Encoder, TruncationWarning  # noqa: E402

TEXTS = [
    "A cat sat.",
    "",
    "the [PAD] dog [PAD]",
    " \n",
    "Привет, мир! 你好，世界 🙂 Ünïcode",
    "the dog ran far " * 300,
]  # noqa: RUF001
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 3}
USUAL = SIZES | {"intermediate_size": 72}
FAMILIES = {
    "bert": USUAL,
    "roberta": USUAL | {"type_vocab_size": 1},
    "xlm-roberta": USUAL | {"hidden_act": "relu"},
    "mpnet": USUAL,
    "distilbert": SIZES | {"hidden_dim": 72},
    "modernbert": USUAL | {"local_attention": 16, "cls_token_id": 0, "sep_token_id": 2},
}
HEADS = {
    "encode": transformers.AutoModel,
    "classify": transformers.AutoModelForSequenceClassification,
    "tag": transformers.AutoModelForTokenClassification,
}

pytestmark = pytest.mark.filterwarnings("ignore::lodflow.encoders.TruncationWarning")


def tiny(folder, family="bert", task="encode", labels=("O", "B-X", "I-X")):
    """Saves a random model, whose tokens are letters."""
    letters = "abcdefghijklmnopqrstuvwxyz."
    names = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    tokenizer = transformers.BertTokenizer({name: i for i, name in enumerate(names)})
    if family != "bert":
        tokenizer = transformers.TokenizersBackend(
            tokenizer_object=tokenizer.backend_tokenizer,
            model_input_names=["input_ids", "attention_mask"],
        )
    tokenizer.model_max_length = 200
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": len(names), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, **FAMILIES[family], **ids, id2label=dict(enumerate(labels))
    )
    torch.manual_seed(0)
    model = HEADS[task].from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(folder)
    return model, tokenizer


@torch.no_grad()
def theirs(model, tokenizer, *text, **options):
    return model(**tokenizer(*text, truncation=True, return_tensors="pt", **options))[0][0]


def edit(file, **changes):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def with_modules(folder, *kinds):
    paths = ["" if kind == "Transformer" else f"{i}_{kind}" for i, kind in enumerate(kinds)]
    pairs = zip(kinds, paths, strict=True)
    modules = [{"type": f"sentence_transformers.models.{k}", "path": path} for k, path in pairs]
    (folder / "modules.json").write_text(json.dumps(modules))


def downloaded(name, **options):
    try:
        return Encoder(name, **options)
    except lf.Error as error:
        if "the hub does not give it" not in str(error):
            raise
        pytest.skip(f"the hub does not give {name}")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("task", HEADS)
def test_each_family_and_head(tmp_path, family, task, place):
    model, tokenizer = tiny(tmp_path / "model", family, task)
    encoder = Encoder(tmp_path / "model", place, max_tokens=30)
    assert encoder.task == task
    wanted = [theirs(model, tokenizer, text) for text in TEXTS]
    if task == "encode":
        ours, expected = encoder.encode(iter(TEXTS)), torch.stack([x.mean(0) for x in wanted])
    elif task == "classify":
        wanted.append(theirs(model, tokenizer, "a query", TEXTS[-1]))
        ours = encoder.classify([*TEXTS, ("a query", TEXTS[-1])])
        expected = torch.stack(wanted).softmax(1)
    else:
        ours = encoder.model(encoder.tokenize(TEXTS))["scores"].numpy()
        expected = torch.cat(wanted).softmax(1)
    np.testing.assert_allclose(ours, expected, atol=1e-4)

    encoder.save(tmp_path / "saved")
    again = HEADS[task].from_pretrained(tmp_path / "saved").eval()
    torch.testing.assert_close(theirs(again, tokenizer, TEXTS[0]), wanted[0])


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_head_stays_with_its_labels(tmp_path, family):
    tiny(tmp_path, family, "classify")
    own, turned = Encoder(tmp_path), Encoder(tmp_path, task="classify", labels=["B-X", "I-X", "O"])
    scores = own.classify("A cat sat.")
    np.testing.assert_allclose(turned.classify("A cat sat."), np.roll(scores, -1), rtol=1e-5)
    turned.save(tmp_path / "turned")
    again = Encoder(tmp_path / "turned", task="classify", labels=own.labels)
    np.testing.assert_allclose(again.classify("A cat sat."), scores, rtol=1e-5)
    other = Encoder(tmp_path, task="classify", labels=["a", "b", "c"])
    assert abs(other.classify("A cat sat.") - scores).max() > 0.01

    lf.Trainer(own.model, own.loss).save_checkpoint(tmp_path / "checkpoint")
    lf.Trainer(again.model, again.loss).load_checkpoint(tmp_path / "checkpoint")
    with pytest.raises(lf.Error, match=r"has the labels \['O', 'B-X', 'I-X'\], and not"):
        lf.Trainer(turned.model, turned.loss).load_checkpoint(tmp_path / "checkpoint")


def test_a_release_of_tokenizers_without_offsets_is_refused(tmp_path, monkeypatch):
    tiny(tmp_path)
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(lf.Error, match='pip install "tokenizers<1"'):
        Encoder(tmp_path)


def test_a_result_that_is_not_finite_is_an_error(tmp_path, place):
    tiny(tmp_path)
    encoder, name = Encoder(tmp_path, place, "float16"), "encoder.layer.0.output.dense.weight"
    encoder.model.scope[name] = encoder.model.scope[name].numpy() * (
        np.inf if place == "cpu" else 1e6
    )
    with pytest.raises(lf.Error, match="overflows float16"):
        encoder.encode("A cat sat.")


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients(tmp_path, family, place):
    model, tokenizer = tiny(tmp_path, family, "classify")
    encoder, texts = Encoder(tmp_path, place, dropout=0), [TEXTS[0], TEXTS[-1]]
    ours = encoder.model.gradients(encoder.loss, list(encoder.model.scope))
    ours = ours(encoder.tokenize(texts, ["I-X", 0]))
    for text, label in zip(texts, [2, 0], strict=True):
        inputs = tokenizer(text, truncation=True, return_tensors="pt")
        (model(**inputs, labels=torch.tensor([label])).loss / 2).backward()
    for name, parameter in model.named_parameters():
        gradient = ours[name.removeprefix(f"{model.base_model_prefix}.") + "@GRAD"].numpy()
        is_linear = isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
        np.testing.assert_allclose(gradient.T if is_linear else gradient, parameter.grad, atol=1e-4)


def test_modules_prompts_and_the_limit_are_the_models_own(tmp_path):
    from safetensors.torch import save_file

    model, tokenizer = tiny(tmp_path)
    with_modules(tmp_path, "Transformer", "Pooling", "Dense", "Normalize")
    edit(
        tmp_path / "1_Pooling/config.json",
        pooling_mode_max_tokens=True,
        pooling_mode_cls_token=True,
    )
    edit(tmp_path / "2_Dense/config.json", out_features=5)
    dense = torch.nn.Linear(128, 5).requires_grad_(False)
    save_file(dense.state_dict(prefix="linear."), tmp_path / "2_Dense/model.safetensors")
    edit(tmp_path / "sentence_bert_config.json", max_seq_length=12)
    prompts = {"query": "q. ", "document": "d. "}
    edit(
        tmp_path / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="query"
    )
    encoder = Encoder(tmp_path)
    for options, prompt in [
        ({}, "q. "),
        ({"prompt_name": "document"}, "d. "),
        ({"prompt": ""}, ""),
    ]:
        with pytest.warns(TruncationWarning, match="cut 1 of the texts to 12 tokens: at 1") as seen:
            ours = encoder.encode(["a b", TEXTS[-1]], **options)
        assert seen[0].message.positions == [1] and seen[0].filename == __file__
        states = theirs(model, tokenizer, prompt + TEXTS[-1], max_length=12)
        wanted = dense(torch.cat([states[0], states.amax(0)])).tanh()
        np.testing.assert_allclose(ours[1], wanted / wanted.norm(), atol=1e-5)
    assert encoder.encode([]).shape == (0, 5) and encoder.encode("a").shape == (5,)


@pytest.mark.parametrize(("words", "strategy"), [(True, "first"), (False, "simple")])
def test_entities_are_the_pipelines(tmp_path, words, strategy):
    model, tokenizer = tiny(tmp_path, task="tag", labels=["O", "B-X", "I-X", "B-Y", "I-Y"])
    model.classifier.bias.data -= theirs(model, tokenizer, TEXTS[-1]).mean(0)
    model.save_pretrained(tmp_path)
    texts = ["The quick brown fox  jumps over a lazy dog. So it goes.", ""]
    pipeline = transformers.pipeline("ner", model, tokenizer=tokenizer, device="cpu")
    wanted = pipeline(texts[0], aggregation_strategy=strategy)
    ours, none = Encoder(tmp_path).tag(texts, words=words)
    assert len(ours) > 2 and none == []
    assert [(x.label, x.start, x.end) for x in ours] == [
        (x["entity_group"], x["start"], x["end"]) for x in wanted
    ]
    assert [x.score for x in ours] == pytest.approx([x["score"] for x in wanted], abs=1e-5)


@pytest.mark.parametrize("max_length", [6, 19, 30])
def test_a_long_text_is_tagged_whole(tmp_path, max_length):
    tiny(tmp_path, task="tag", labels=["B-X", "B-Y"])
    text = "one two three four " * 9
    for found in Encoder(tmp_path, max_length=max_length, max_tokens=40).tag([text, text]):
        assert [x.text for x in found] == text.split()


def test_a_new_head_learns_and_is_saved(tmp_path, place):
    tiny(tmp_path / "base")
    encoder = Encoder(tmp_path / "base", place, task="tag", labels=["O", "B-PET"])
    sentences = [["a", "cat", "ran"], ["dog", "ran"], ["a", "dog"]]
    data = encoder.tokenize(sentences, [["O", "B-PET", "O"], ["B-PET", "O"], ["O", "B-PET"]])
    assert data["labels"][2] == [-100, 0, 1, -100, -100, -100]
    trainer = lf.Trainer(encoder.model, encoder.loss, "adamw", frozen="embeddings")
    for _ in range(40):
        trainer.step(data)
    encoder.save(tmp_path / "tuned")
    assert [x.text for x in Encoder(tmp_path / "tuned").tag("a cat ran")] == ["cat"]
    with pytest.raises(lf.Error, match="exists"):
        encoder.save(tmp_path / "base")


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_it_exports_as_any_model(tmp_path, family):
    onnxruntime = pytest.importorskip("onnxruntime")
    tiny(tmp_path, family)
    encoder = Encoder(tmp_path)
    feeds, wanted = encoder.tokenize(TEXTS), encoder.encode(TEXTS)
    encoder.model.export(tmp_path / "exported")
    np.testing.assert_array_equal(lf.load(tmp_path / "exported")(feeds)["embedding"], wanted)
    encoder.model.export(tmp_path / "model.onnx")
    padded = {}
    for name, examples in feeds.items():
        padded[name] = np.array([x + [0] * (200 - len(x)) for x in examples])[..., None]
        padded[f"{name}.lengths"] = np.array(list(map(len, examples)))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (ours,) = session.run(None, {x.name: padded[x.name] for x in session.get_inputs()})
    np.testing.assert_allclose(ours, wanted, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_in_shards_and_in_16_bits(tmp_path, dtype):
    model, tokenizer = tiny(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    model.to(dtype).save_pretrained(tmp_path, max_shard_size="50KB")
    wanted = theirs(model.float(), tokenizer, TEXTS[0]).mean(0)
    np.testing.assert_allclose(Encoder(tmp_path).encode(TEXTS[0]), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: edit(x / "config.json", model_type="deberta"), "model_type = 'deberta'"),
        (lambda x: edit(x / "config.json", hidden_act="mish"), "hidden_act = 'mish'"),
        (lambda x: edit(x / "config.json", position_embedding_type="alibi"), "'alibi'"),
        (lambda x: edit(x / "config.json", auto_map={"AutoModel": "my.Code"}), "auto_map"),
        (lambda x: edit(x / "config.json", architectures=["BertForX"]), "a BertForX"),
        (lambda x: edit(x / "config.json", num_hidden_layers=2), "encoder.layer.2.* no place"),
        (lambda x: edit(x / "config.json", num_hidden_layers=4), "lack encoder.layer.3"),
        (lambda x: edit(x / "config.json", intermediate_size=8), r"settings say \(8, 64\)"),
        (lambda x: (x / "config.json").write_text("{"), "config.json is no JSON"),
        (lambda x: (x / "model.safetensors").rename(x / "pytorch_model.bin"), "no pickle"),
        (lambda x: (x / "model.safetensors").write_text("version https://git-lfs"), "Git LFS"),
        (lambda x: (x / "tokenizer.json").write_text("[]"), "tokenizer cannot be read"),
        (lambda x: with_modules(x, "Transformer", "CNN"), "models.CNN"),
        (lambda x: with_modules(x, "Transformer", "Pooling"), "no 1_Pooling/config.json"),
    ],
)
def test_what_is_unknown_is_refused_by_name(tmp_path, damage, message):
    tiny(tmp_path)
    damage(tmp_path)
    with pytest.raises(lf.Error, match=message):
        Encoder(tmp_path)


def test_mistakes_in_a_call(tmp_path):
    tiny(tmp_path)
    encoder = Encoder(tmp_path)
    for call, message in [
        (lambda: encoder.encode(["a", None]), "text 1 is no string"),
        (lambda: encoder.encode(["\ud800"]), "text 0 is no valid Unicode"),
        (lambda: encoder.encode("a", prompt_name="query"), "no prompt 'query'"),
        (lambda: encoder.tag("a"), "cannot tag"),
        (lambda: Encoder(tmp_path, task="tag"), "give labels"),
        (lambda: Encoder(tmp_path, max_length=513), "to 512"),
        (lambda: Encoder(tmp_path / "none"), "no such folder"),
    ]:
        with pytest.raises((lf.Error, TypeError), match=message):
            call()


def test_labels_are_checked_and_never_guessed(tmp_path):
    tiny(tmp_path)
    named, stars, scored = (
        Encoder(tmp_path, task="classify", labels=labels)
        for labels in (np.array(["bad", "good"]), ["1", "2"], ["relevance"])
    )
    assert np.ravel(named.tokenize("abc", "good")["labels"]).tolist() == [1]
    assert np.ravel(named.tokenize(["a"] * 2, [np.int64(0), True])["labels"]).tolist() == [0, 1]
    assert np.ravel(named.tokenize(["a"] * 2, torch.tensor([1, 0]))["labels"]).tolist() == [1, 0]
    for encoder, label in [(named, 2), (named, None), (named, 0.5), (stars, 1), (scored, "high")]:
        with pytest.raises(lf.Error, match="text 0"):
            encoder.tokenize(["a"], [label])
    with pytest.raises(TypeError, match="as strings"):
        Encoder(tmp_path, task="classify", labels=[1, 2])

    with pytest.raises(lf.Error, match="text 1 has the label 4.2, but scores go from 0 to 1"):
        scored.tokenize(["a", "a"], [1, 4.2])
    data = scored.tokenize(np.array([["a", "a cat"], ["a", "dog"]]), [1, 0])
    trainer = lf.Trainer(scored.model, scored.loss)
    for _ in range(30):
        trainer.step(data)
    assert scored.rerank("a", ["a cat", "dog"]).round().tolist() == [1, 0]


def test_minilm_from_the_hub():
    ours = downloaded(MINILM).encode(TEXTS)
    model = transformers.AutoModel.from_pretrained(MINILM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    means = torch.stack([theirs(model, tokenizer, text, max_length=256).mean(0) for text in TEXTS])
    np.testing.assert_allclose(ours, torch.nn.functional.normalize(means), atol=1e-5)
    assert (Encoder(MINILM, precision="int8").encode(TEXTS) * ours).sum(1).min() > 0.99

    code = f"import sys, lodflow.encoders as e; e.Encoder({MINILM!r}).encode('a')"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_reranker_from_the_hub():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    ours = downloaded(name).rerank("Who sat?", TEXTS)
    model = HEADS["classify"].from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    wanted = [theirs(model, tokenizer, ["Who sat?"], [text]).item() for text in TEXTS]
    np.testing.assert_allclose(ours, wanted, atol=1e-4)
