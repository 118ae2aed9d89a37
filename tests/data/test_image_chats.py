"""Rows with images, for a model with its own processor."""

import base64
import json
import re
import threading
from functools import cache
from unittest.mock import patch

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from lexp.cell.identity import identity
from lexp.cell.inputs import InputFinder
from lexp.cell.legality import why_unsupported
from lexp.cell.resolve import resolve
from lexp.data import image_chats
from lexp.data.batches import HeldOutBatches, Steps
from lexp.data.mixture import load_data
from lexp.models.tokenizer import load_tokenizer
from lexp.models.vision.tokens import IMAGE_TOKEN
from lexp.utils.errors import InputError
from support.pictures import noise
from support.specs import CPU, asked
from support.vlms import write_chats, write_vlm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("image_chats")
    write_vlm("idefics3", root / "model")
    write_chats(root, copies=3)
    return root


@cache
def _asked(command):
    return asked(command)


def cell_of(file, settings=""):
    spec = _asked(f"model.id={file.parent / 'model'} data.path=unused {settings}")
    spec = spec.model_copy(update={"data": spec.data.model_copy(update={"path": str(file), "eval_path": str(file)})})
    inputs = InputFinder().inputs(spec)
    return resolve(spec, CPU, model=inputs.model), inputs


def corpus_of(file, settings=""):
    spec, inputs = cell_of(file, settings)
    return load_data(spec, inputs, lambda: load_tokenizer(spec.model, inputs.model))


def written(folder, *rows, name="rows.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def chat(*parts, answer="Yes"):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]}


def sharegpt(question, **columns):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "Yes"}], **columns}


def image(path):
    return {"type": "image_url", "image_url": {"url": path}}


def contents(file, settings=""):
    corpus = corpus_of(file, settings)
    (batch,) = HeldOutBatches(corpus.train, 99)
    return batch.tokens, batch.targets, batch.pixels.load().tensors


def test_every_form_gives_the_same_examples(folder):
    expected = contents(
        written(folder, chat("Hi"), chat(image("0.png"), "A"), chat("B", image("1.png"), image("2.png")))
    )
    raw = [(folder / f"{n}.png").read_bytes() for n in range(3)]
    urls = [f"data:image/png;base64,{base64.b64encode(each).decode()}" for each in raw]
    blank, names = {"type": "image"}, [[], ["0.png"], ["1.png", "2.png"]]
    placed = [chat("Hi"), chat(blank, "A"), chat("B", blank, blank)]
    questions = ["Hi", "<image>A", "B<image><image>"]
    forms = [
        [
            chat("Hi"),
            chat(image(urls[0]), "A"),
            chat("B", *({"type": "input_image", "image_url": u} for u in urls[1:])),
        ],
        [row | {"images": files} for row, files in zip(placed, names, strict=True)],
        [sharegpt("Hi"), sharegpt("A", image="0.png"), sharegpt(questions[2], images=names[2])],
        [{"question": q, "answer": "Yes", "images": files} for q, files in zip(questions, names, strict=True)],
        [
            {"question": "Hi", "answer": "Yes"},
            *({"question": questions[n], "answer": "Yes", "images": names[n]} for n in (1, 2)),
        ],
        [
            chat("Hi"),
            {"file_name": "gone.png", "image": urls[0]} | chat("A"),
            chat("B", blank | {"index": 1}, blank | {"index": 0}) | {"images": names[2][::-1]},
        ],
    ]
    files = [written(folder, *rows, name=f"{n}.jsonl") for n, rows in enumerate(forms)]
    stored = [[], [{"bytes": raw[0], "path": None}], [{"bytes": each, "path": "gone.png"} for each in raw[1:]]]
    rows = [sharegpt(question, images=each) for question, each in zip(questions, stored, strict=True)]
    parquet.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    (folder / "rows.csv").write_text(
        "images,question,answer\n,Hi,Yes\n0.png,A,Yes\n\"['1.png', '2.png']\",B<image><image>,Yes\n"
    )
    for file in (*files, folder / "rows.parquet", folder / "rows.csv"):
        torch.testing.assert_close(contents(file), expected, rtol=0, atol=0, msg=file.name)
        assert not [note for note in corpus_of(file).warnings() if not re.search("also in the|: 'file_name'", note)]


def test_a_turn_may_list_its_own_images(folder):
    (question, answer), expected = chat("A")["messages"], contents(written(folder, chat(image("0.png"), "A")))
    row = {"messages": [question | {"content": "A", "images": ["0.png"]}, answer]}
    torch.testing.assert_close(contents(written(folder, row)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("column", "warns"), [("image_2", True), ("images", True), ("image_url", False)])
def test_a_second_column_of_images_is_not_left_out_silently(folder, column, warns):
    rows = sharegpt("A", image="0.png", **{column: None}), sharegpt("B", image="0.png", **{column: "1.png"})
    assert (f"has images in '{column}'" in " ".join(corpus_of(written(folder, *rows)).warnings())) == warns


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (sharegpt("<image><image>", images=["0.png"]), "places for 2 image.*'images' has 1"),
        (sharegpt("<image>", images=[]), "places for 1 image.*'images' has 0"),
        (chat({"type": "image"}), "no column of images"),
        (chat(image("0.png"), "What is an <image> tag?"), "the text holds <image>"),
        (chat("What is an <image> tag?"), "the text holds <image>"),
        (chat(image("http://127.0.0.1:1/a.png")), "web address"),
        (chat(image("gone.png")), "is missing"),
        (chat(image("model/config.json")), "is not an image"),
        (chat("Draw", answer=[image("0.png")]), "is the assistant's and has an image"),
        (chat({"type": "video", "video": "a.mp4"}), "type 'video'"),
        (sharegpt("<video>Why?", videos=["a.mp4"]), "asks about its 'videos'"),
    ],
)
@pytest.mark.sampled(6)
def test_a_mistake_names_its_row(folder, row, cause):
    first = chat(image("0.png")) if "messages" in row else sharegpt("A", images=["0.png"])
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        corpus_of(written(folder, first, row))


def test_a_row_is_dropped_if_seq_len_would_cut_an_image(folder):
    late = chat("Hi", answer="a" * 99)["messages"] + chat(image("1.png"))["messages"]
    file = written(folder, chat(image("3.png"), answer="a" * 99), {"messages": late})
    first, second = (corpus_of(file).train[n][0] for n in range(2))
    end = int((first == IMAGE_TOKEN).nonzero()[0][-1]) + 30
    assert IMAGE_TOKEN in second[end:]
    corpus = corpus_of(file, f"seq_len={end} data.train_on_prompt=true")
    assert corpus.train.column("line").tolist() == [1]
    assert "not every image" in " ".join(corpus.warnings())
    ids, trained = corpus.train[0]
    assert trained[1:].tolist() == (ids != IMAGE_TOKEN)[1:].tolist()


def test_examples_are_the_same_however_their_images_are_tiled(folder):
    files = [written(folder, chat(image(f"{n}.png"), text), name=f"{n}{text}.jsonl") for n, text in ("0A", "0B", "1A")]
    tiled, *others = (corpus_of(file).train for file in files)
    whole = corpus_of(files[0], "vision.processor.do_image_splitting=false").train
    assert len(whole[0][0]) < len(tiled[0][0])
    assert whole.fingerprint == tiled.fingerprint not in [other.fingerprint for other in others]


def test_a_question_gets_only_the_images_before_its_answer(folder):
    split = corpus_of(folder / "chats.jsonl").train
    prompts = [prompt for prompt, _ in split.store.questions(3)]
    assert [len(split.pixels([3]).before([len(prompt)])) for prompt in prompts] == [1, 2]
    for prompt in prompts:
        tiles = split.pixels([3]).before([len(prompt)]).load().tensors["pixel_values"].shape[1]
        assert prompt.count(IMAGE_TOKEN) == 4 * tiles


def test_shuffling_keeps_the_tokens_and_changes_every_rows_images(folder):
    split = corpus_of(folder / "chats.jsonl").train
    for right, wrong in zip(*(HeldOutBatches(split, 1, wrong_images=each) for each in (False, True)), strict=True):
        assert wrong.tokens.equal(right.tokens)
        assert bool(wrong.pixels) == bool(right.pixels)
        if right.pixels:
            own, other = (each.pixels.load().tensors["pixel_values"] for each in (right, wrong))
            assert own.shape == other.shape
            assert not own.equal(other)


def test_images_are_processed_ahead_by_other_threads_and_must_not_change(folder):
    noise(50).save(folder / "own.png")
    spec, _ = cell_of(file := written(folder, *[chat(image("own.png"), str(n)) for n in range(9)]), "batch=1")
    corpus, threads, opened = corpus_of(file), [], image_chats.open_image
    steps = iter(Steps(corpus.train, spec.model_copy(update={"global_batch": 1})))
    with patch.object(image_chats, "open_image", lambda each: threads.append(threading.get_ident()) or opened(each)):
        next(steps).micro_batches[0].pixels.load()
        corpus.processor.pool.shutdown()
    assert len(threads) == 5
    assert threading.get_ident() not in threads
    (batch,) = HeldOutBatches(corpus_of(file).train, 9)
    noise(51).save(folder / "own.png")
    with pytest.raises(InputError, match=r"own\.png has changed"):
        batch.pixels.load()


def test_images_mix_with_text_that_may_be_packed(folder):
    story = written(folder, *({"text": f"Once upon time {n}. " * 9} for n in range(9)), name="story.jsonl")
    pairs = written(folder, *({"prompt": f"{n}?", "completion": "a"} for n in range(4)), name="pairs.jsonl")
    paths = f"[{{path:{story},pack:true}},{pairs},{folder / 'chats.jsonl'}]"
    spec = asked(f"model.id={folder / 'model'} data.path={paths} data.eval_size=2 seq_len=200")
    inputs = InputFinder().inputs(spec)
    split = load_data(spec, inputs, lambda: load_tokenizer(spec.model, inputs.model)).train
    assert [len(part) for part in split.parts] == [5, 2, 8]  # Two chats are too long.
    for batch in HeldOutBatches(split, 5):
        tiles = batch.pixels.load().tensors["pixel_values"].shape[1] if batch.pixels else 0
        assert (batch.tokens == IMAGE_TOKEN).sum() == 4 * tiles
    assert tiles


def test_running_text_beside_images_is_cut_anew_for_each_seq_len(folder):
    (folder / "story.txt").write_text("".join(f"Once upon time {n}. " * 9 + "\n\n" for n in range(200)))
    spec = asked(f"model.id={folder / 'model'} data.path=[{folder / 'story.txt'},{folder / 'chats.jsonl'}]")
    inputs, rows = InputFinder().inputs(spec), []
    for each in (spec.model_copy(update={"seq_len": length}) for length in (400, 200)):
        story, _ = load_data(each, inputs, lambda: load_tokenizer(spec.model, inputs.model)).train.parts
        rows.append(story.column("row").max())
    assert rows[0] < rows[1]


def test_a_sweep_of_tasks_asks_anew_whether_the_tower_is_used(folder):
    pair = {"prompt": "Which?", "chosen": "This", "rejected": "That"}
    file = written(folder, *[pair] * 2500, pair | {"images": ["0.png"]}, name="last.jsonl")  # Past the early check.
    finder, command = InputFinder(), f"model.id={folder / 'model'} data.path={file}"
    assert [finder.model(asked(f"{command} task={task}")).takes_images for task in ("sft", "dpo")] == [True, False]


def test_the_tower_is_used_if_any_row_has_an_image_and_its_settings_count_only_then(folder):
    def name(file, settings=""):
        return identity(*cell_of(file, settings), CPU)

    late = written(folder, *[sharegpt("Hi")] * 30, sharegpt("A", images=["0.png"]), name="late.jsonl")
    text = written(folder, sharegpt("Hi", path="notes.txt"), name="text.jsonl")
    assert [cell_of(file)[0].vision.native for file in (late, text)] == [True, None]
    assert name(text) == name(text, "vision.train=all") == name(text, "vision.native=false")
    assert name(late) == name(late, "vision.native=true")
    assert len({name(late), name(late, "vision.train=all"), name(late, "vision.native=false")}) == 3
    assert cell_of(late, "vision.native=false")[0].vision == cell_of(text)[0].vision
    spec, inputs = cell_of(late, "devices=2 strategy=deepspeed_z3")
    assert "ZeRO-3" in why_unsupported(spec, inputs.model, CPU)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("data.image=fotos", "No training row has an image"),
        ("vision.processor.do_image_spliting=false", "do_image_splitting"),
        ("data.pack=true", "would cut its images apart"),
        ("vision.native=true model.id=null model=tiny", "has no vision tower"),
    ],
)
def test_a_wrong_setting_is_refused(folder, settings, cause):
    with pytest.raises(InputError, match=cause):
        corpus_of(written(folder, sharegpt("A", images=["0.png"])), settings)
