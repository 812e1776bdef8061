import copy
import json
import pickle

import pytest
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

import tokentape
from tests.support import toy_tokenizer
from tests.support.conversations import CONVERSATIONS, TOOLS, call, says
from tests.support.judge import prepared
from tests.support.rollouts import WITH_TOOLS
from tests.support.toy import user
from tests.support.vocabularies import STOCK, folder, template, tokenizer, trl_templates
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.deepseek import DSML
from tokentape.tokenization.templates.patches import PRESERVING, preserving_template

MESSAGES = [user("q"), says("x", "m"), user("r")]
KEPT, REMOVED = [1, 10, 3, 7, 30, 8, 20, 2, 1, 11, 3], [1, 10, 3, 20, 2, 1, 11, 3]


@pytest.fixture
def toy(tmp_path):
    return toy_tokenizer.save(tmp_path / "toy")


def ids(loaded, messages=MESSAGES, **options):
    options = {"add_generation_prompt": True, "return_dict": False} | options
    return loaded.apply_chat_template(messages, **options)


@pytest.mark.parametrize(("option", "keeping"), PRESERVING.items())
def test_history_is_kept_unless_its_removal_is_asked_for(toy, option, keeping):
    default, removal = tokentape.get_tokenizer(toy), {option: not keeping}
    removing = tokentape.get_tokenizer(toy, **removal)

    assert ids(default) == ids(removing, **{option: keeping}) == KEPT
    assert ids(default, **removal) == ids(removing) == REMOVED


@pytest.mark.parametrize(("option", "keeping"), PRESERVING.items())
def test_tokenize_keeps_history_where_its_tokenizer_does(toy, option, keeping):
    def tokenized(loaded, **arguments):
        history = tokentape.ChatHistory(MESSAGES, chat_template_kwargs=arguments)
        return [*history.tokenize(model="toy", tokenizer=loaded).token_ids, 3]

    default, removal = tokentape.get_tokenizer(toy), {option: not keeping}
    removing = tokentape.get_tokenizer(toy, **removal)

    assert tokenized(default) == tokenized(removing, **{option: keeping}) == KEPT
    assert tokenized(default, **removal) == tokenized(removing) == REMOVED


def test_a_tokenizer_that_truncates_is_copied_once_until_it_gains_a_token(toy):
    loaded = tokentape.get_tokenizer(toy)
    ChatModel.of(loaded)
    loaded("qrs", truncation=True, max_length=1)

    first, second = (ChatModel.of(loaded).vocabulary for _ in range(2))
    loaded.add_tokens(["qr"])

    assert first is second
    assert first.encode("qrs").ids.tolist() == [10, 11, 12]
    assert ChatModel.of(loaded).vocabulary.encode("qrs").ids.tolist() == [len(loaded) - 1, 12]


def test_instances_share_no_template(toy):
    one, other = tokentape.get_tokenizer(toy), tokentape.get_tokenizer(toy)
    copied = copy.deepcopy(other)

    one.chat_template = copied.chat_template = "t"

    assert (ids(one), ids(copied), ids(other)) == ([13], [13], KEPT)


def test_a_tokenizer_survives_pickling_and_saving(toy, tmp_path):
    loaded = tokentape.get_tokenizer(toy)
    loaded.save_pretrained(tmp_path / "saved")

    again = tokentape.get_tokenizer(tmp_path / "saved")

    assert ids(pickle.loads(pickle.dumps(loaded))) == ids(again) == KEPT
    assert again.chat_template == loaded.chat_template
    assert ids(transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")) == KEPT


def test_an_unknown_template_is_left_alone(toy):
    assert tokentape.get_tokenizer(toy, chat_template="{{ 1 }}").chat_template == "{{ 1 }}"


def test_options_go_to_the_hub_without_the_variant(toy, monkeypatch):
    load, calls = transformers.AutoTokenizer.from_pretrained, []

    def from_the_hub(name, **options):
        calls.append((name, options))
        return load(toy)

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", from_the_hub)

    tokentape.get_tokenizer("org/model:step-4", "v2", token="t")

    assert calls == [("org/model", {"revision": "v2", "token": "t", "trust_remote_code": False})]


def test_a_folder_may_have_a_colon_and_a_missing_one_is_named(tmp_path):
    assert ids(tokentape.get_tokenizer(toy_tokenizer.save(tmp_path / "run:4"))) == KEPT
    with pytest.raises(FileNotFoundError, match=r"no folder .*run:5"):
        tokentape.get_tokenizer(tmp_path / "run:5")


@pytest.mark.parametrize(
    "written",
    [{"tokenizer_class": "TokenizersBackend"}, {"extra_special_tokens": []}],
    ids=["class", "list"],
)
def test_a_tokenizer_that_transformers_5_saved_loads_or_says_what_it_needs(toy, written):
    config = json.loads((toy / "tokenizer_config.json").read_text())
    config |= {"backend": "tokenizers"} | written
    (toy / "tokenizer_config.json").write_text(json.dumps(config))

    if transformers.__version__.startswith("4."):
        with pytest.raises(ImportError, match=r"toy needs transformers 5\.0 or later, and 4\."):
            tokentape.get_tokenizer(toy)
    else:
        assert ids(tokentape.get_tokenizer(toy)) == KEPT


def test_a_repositorys_code_runs_only_if_it_is_allowed(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    ran = tmp_path / "ran"
    (toy / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(ran)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (toy / "tokenizer_config.json").write_text(json.dumps(config))

    with pytest.raises(ValueError, match="trust_remote_code"):
        tokentape.get_tokenizer(toy)
    assert not ran.exists()
    assert ids(tokentape.get_tokenizer(toy, trust_remote_code=True)) == KEPT
    assert ran.exists()


def rendered(source, messages, opens, **arguments):
    request = prepared({"messages": messages}, source)
    options = {"chat_template": source, "add_generation_prompt": opens, **arguments}
    return render_jinja_template([request["messages"]], TOOLS, **options)[0][0]


def patchable():
    sources = {path.stem: path.read_text() for path in trl_templates()}
    return {name: text for name, text in sources.items() if preserving_template(text) != text}


def test_removal_restores_each_stock_template_and_patching_twice_changes_nothing():
    for name, stock in patchable().items():
        patched, removal = preserving_template(stock), STOCK | {"clear_thinking": True}

        assert preserving_template(patched) == patched
        assert rendered(patched, WITH_TOOLS, True, **STOCK) == rendered(
            stock, WITH_TOOLS, True, **removal
        ), name


def test_no_template_of_these_families_rewrites_an_earlier_turn():
    families = ("qwen3", "glm", "gemma4")
    messages, rewriting = [*WITH_TOOLS[:4], says("Sunny  ", "Report"), user("Thanks")], []
    for path in (path for path in trl_templates() if path.stem.startswith(families)):
        source = preserving_template(path.read_text())
        arguments = PRESERVING | {"enable_thinking": True}
        before = rendered(source, messages[:-1], False, **arguments)
        after = rendered(source, messages, True, **arguments)
        rewriting += [] if after.startswith(before) and "Sunny  " in after else [path.stem]

    assert rewriting == []


def test_arguments_become_an_object_only_for_a_template_that_needs_one():
    compact = call(1, "f") | {"function": {"name": "f", "arguments": '{"city":"Paris"}'}}
    messages = [user("Hi"), says("", None, compact)]

    assert '{"city":"Paris"}' in ids(tokenizer("qwen3"), messages, tokenize=False)
    assert "<parameter=city>\nParis" in ids(tokenizer("qwen3.5"), messages, tokenize=False)


@pytest.mark.parametrize("arguments", ['{"city":"Paris"}', '{"city": "Par'])
def test_tokenize_spells_arguments_as_its_tokenizer_does(arguments):
    written = call(1, "f") | {"function": {"name": "f", "arguments": arguments}}
    messages, loaded = [user("Hi"), says("", "Hm", written)], tokenizer("qwen3")

    record = tokentape.ChatHistory(messages).tokenize(model="m", tokenizer=loaded)

    assert record.token_ids.tolist() == ids(loaded, messages, add_generation_prompt=False)[:-1]


def test_arguments_that_cannot_become_an_object_name_their_call():
    broken = call(1, "f") | {"function": {"name": "f", "arguments": "{"}}

    with pytest.raises(ValueError, match="arguments of a call to 'f' are not JSON"):
        ids(tokenizer("qwen3.5"), [user("Hi"), says("", None, broken)])


def test_for_deepseek_no_template_means_its_encoder_and_a_template_wins():
    loaded = tokenizer("deepseek-v4")

    assert ids(loaded, chat_template=None) == ids(loaded)
    assert 128803 in ids(loaded)
    assert ids(loaded, chat_template=template("qwen3"), tokenize=False).startswith("<|im_start|>")


def deepseek_v32(path):
    toy = tokentape.get_tokenizer(toy_tokenizer.save(path, template=""))
    toy.add_tokens([DSML])
    toy.save_pretrained(path)
    return tokentape.get_tokenizer(path, chat_template=None)


@pytest.mark.parametrize("thinking", [False, True])
def test_an_old_deepseek_turn_keeps_the_mode_that_it_was_sampled_in(tmp_path, thinking):
    messages = [
        user("1"),
        says("A", "M"),
        user("2"),
        says("B"),
        user("3"),
        says("C", ""),
        user("4"),
    ]
    end = "<｜end▁of▁sentence｜><｜User｜>"

    for loaded in (tokenizer("deepseek-v4"), deepseek_v32(tmp_path)):
        text = ids(loaded, messages, tokenize=False, thinking=thinking)

        assert text.split("<｜Assistant｜>")[1:] == [
            f"<think>M</think>A{end}2",
            f"</think>B{end}3",
            f"<think></think>C{end}4",
            "<think>" if thinking else "</think>",
        ]


def test_harmony_keeps_the_terminator_that_was_sampled():
    loaded = tokenizer("gpt-oss")

    assert 200002 in ids(loaded)
    assert 200002 not in ids(loaded, **STOCK)


def test_harmony_keeps_a_typed_tag_as_text_in_every_shape_of_result():
    loaded, chats = tokenizer("gpt-oss"), [[user("<|return|>")], [user("")]]

    long, short = (ids(loaded, chat) for chat in chats)
    padded = ids(loaded, chats, padding=True, return_dict=True, return_tensors="np")

    assert 200002 not in long
    assert padded["input_ids"][0].tolist() == long
    assert padded["attention_mask"].sum(axis=1).tolist() == [len(long), len(short)]
    assert ids(loaded, chats[0], truncation=True, max_length=3) == long[:3]
    positional = loaded.apply_chat_template(chats[0], None, None, None, True, return_dict=True)
    assert positional["input_ids"] == long


@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v4"])
def test_a_family_without_a_template_returns_what_this_transformers_would(family):
    stock = transformers.AutoTokenizer.from_pretrained(folder("qwen3"))

    returned = tokenizer(family).apply_chat_template([user("Hi")])

    assert type(returned) is type(stock.apply_chat_template([user("Hi")]))


def test_the_stock_behaviour_is_that_of_transformers():
    stock = transformers.AutoTokenizer.from_pretrained(folder("qwen3"))

    for request in CONVERSATIONS.values():
        given = {"messages": request["messages"], "tools": request.get("tools")}
        assert ids(tokenizer("qwen3"), **given, **STOCK) == ids(stock, **given)
