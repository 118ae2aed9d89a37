"""The combinations that must be refused, as the manual gives them. Nothing here is taken from lexp's own rules.

A row has a method, an optimizer, a precision, a layout, a memory option and data. A rule applies to a row if each
factor that it names has one of the rule's values.
"""

from typing import NamedTuple


class Refusal(NamedTuple):
    reason: str
    """A part of the message."""
    factors: dict[str, set[str]]
    by_the_method: bool = False
    """Only the method can say, once a worker has built it."""


def levels(key, names):
    return {f"{key}={name}" for name in names.split()}


def method(names):
    return {"method": levels("method", names)}


def optimizer(names):
    return {"optimizer": levels("optimizer", names)}


def precision(names):
    return {"precision": levels("precision", names)}


def layout(names):
    """By the headings of the table in parallel.md."""
    settings = {"ddp": "strategy=ddp", "fsdp": "strategy=fsdp", "tp": "tp=2", "pp": "pp=2"}
    settings |= {f"z{stage}": f"strategy=deepspeed_z{stage}" for stage in (1, 2, 3)}
    return {"strategy": {f"devices=2 {settings[name]}" for name in names.split()}}


def init(names, of="lora"):
    return {"method": {f"method={of} lora.init={name}" for name in names.split()}}


INITS = "gaussian nora orthogonal mica pissa pissa_niter_2 olora loftq eva corda astra lora_ga"
WHOLE_MODULES, NEW_TOKENS = "method=lora lora.also_train=[lm_head,all-norms]", "method=lora model.new_tokens=[aaa]"
QUANTISED_INITS = init("olora eva", of="qlora")
LORA_OPTIONS = [*sorted(init(INITS)["method"] | QUANTISED_INITS["method"]), WHOLE_MODULES, NEW_TOKENS]
QLORA = {"method": {"method=qlora", *QUANTISED_INITS["method"]}}
VISION_LANGUAGE = "model.id=llava model.pretrained=true data.path=pictures/chats.jsonl"
ENCODER = "{model_type:dinov2,hidden_size:16,num_hidden_layers:1,num_attention_heads:2,image_size:28}"
JOINED_ENCODER = f"data=shapes vision.architecture={ENCODER}"
ITS_OWN_TOWER, WITH_IMAGES = {"data": {VISION_LANGUAGE}}, {"data": {VISION_LANGUAGE, JOINED_ENCODER}}
READ_THE_DATA = {"method": init("eva corda astra lora_ga")["method"] | init("eva", of="qlora")["method"]}
LEARNED_PROMPTS = method("p_tuning prefix_tuning prefix_from_text prompt_tuning")

EVERYTHING_OFFLOADED = {"memory": {"memory=offload"}}
OPTIMIZER_OFFLOADED = {"memory": {"memory=offload", "memory.offload=[optimizer]"}}
ATTENTION_RECOMPUTED = {"memory": {"memory=offload", "memory=recompute", "memory.recompute=[attention,feed_forward]"}}

NOT_PLAIN_LORA = method(
    "adalora adaption_prompt boft dora fourierft ia3 ln_tuning loha lokr lorafa miss miss_bat oft p_tuning "
    "prefix_tuning prompt_tuning randlora vblora vera adamss beft c3a deft delora frod glora gralora hira lily osf "
    "peanut prefix_from_text psoft pvera road shira tinylora trainable_tokens unilora waveft"
)
NEED_THE_WHOLE_MODEL = method("adamss frod lily osf psoft shira tinylora")
EIGHT_BIT = "adam8bit adamw8bit paged_adamw8bit"
BY_MATRIX = "muon galore apollo"
NOT_ADAMW = f"adam adamw_bf16 sgd adafactor lion ademamix schedule_free {EIGHT_BIT} {BY_MATRIX}"
NEED_WHOLE_WEIGHTS = f"adafactor ademamix galore apollo {EIGHT_BIT}"
NO_MATRICES = method(
    "adaption_prompt boft fourierft ia3 ln_tuning oft p_tuning prefix_tuning prompt_tuning vera adamss beft c3a frod "
    "glora gralora miss_bat prefix_from_text psoft pvera randlora road shira tinylora trainable_tokens unilora "
    "vblora waveft"
)

REFUSALS = [
    # methods.md
    Refusal("its own variant of AdamW", method("lorafa") | optimizer(NOT_ADAMW), True),
    Refusal("cannot be recomputed", method("prefix_tuning prefix_from_text") | ATTENTION_RECOMPUTED, True),
    Refusal("needs the whole model on each device", NEED_THE_WHOLE_MODEL | layout("fsdp z3"), True),
    Refusal("needs the whole model on each device", NEED_THE_WHOLE_MODEL | EVERYTHING_OFFLOADED, True),
    Refusal("does the base's matmuls itself", method("frod glora shira") | precision("fp8"), True),
    # training.md
    Refusal("needs the base in bf16", QLORA | precision("fp8")),
    # lora.md
    Refusal("splits plain LoRA, with no", {"method": {WHOLE_MODULES, NEW_TOKENS}} | layout("tp pp")),
    Refusal("splits a quantised base under plain LoRA only", QUANTISED_INITS | layout("fsdp z3 pp")),
    # images.md
    Refusal("ZeRO-3 needs every rank to run the vision tower alike", ITS_OWN_TOWER | layout("z3")),
    Refusal("knows the layers of", ITS_OWN_TOWER | layout("tp pp")),
    Refusal("would displace this model's images", ITS_OWN_TOWER | LEARNED_PROMPTS, True),
    Refusal("`n_frequency` should be less", ITS_OWN_TOWER | method("waveft fourierft"), True),  # Its layers are tiny.
    Refusal("Unsupported model type", ITS_OWN_TOWER | method("adaption_prompt"), True),
    Refusal("more shira params", ITS_OWN_TOWER | method("shira"), True),
    Refusal("is calibrated on text alone", WITH_IMAGES | READ_THE_DATA, True),
    # optimizers.md
    Refusal("would be plain AdamW", NO_MATRICES | optimizer(BY_MATRIX), True),
    Refusal("can change its weights between steps", method("adalora adamss") | optimizer("schedule_free"), True),
    Refusal("averages its weights on the device", optimizer("schedule_free") | OPTIMIZER_OFFLOADED),
    # speed.md
    Refusal("must stay on its device", QLORA | EVERYTHING_OFFLOADED),
    Refusal("shares weights between blocks", method("vblora unilora") | EVERYTHING_OFFLOADED),
    Refusal("Loss scaling needs the gradients", precision("fp16_mixed") | EVERYTHING_OFFLOADED),
    Refusal("needs its weights and gradients on the device", method("adalora") | EVERYTHING_OFFLOADED, True),
    Refusal("moves its state by itself", optimizer("paged_adamw8bit") | OPTIMIZER_OFFLOADED),
    Refusal("optimizer of its own", method("lorafa") | OPTIMIZER_OFFLOADED, True),
    # parallel.md
    Refusal("cannot split a base in nf4", QLORA | layout("tp")),
    Refusal("splits full models and plain LoRA", NOT_PLAIN_LORA | layout("tp pp")),
    Refusal("shares weights between blocks", method("vblora unilora") | layout("fsdp z3 tp pp")),
    Refusal("needs whole weights and gradients", method("adalora lorafa") | layout("fsdp z1 z2 z3 tp pp")),
    Refusal("updates weights in pieces", optimizer("adamw_bf16 muon schedule_free") | layout("z1 z2 z3")),
    Refusal("updates weights in pieces", optimizer(NEED_WHOLE_WEIGHTS) | layout("fsdp z1 z2 z3 tp pp")),
    Refusal("always keeps master weights", method("full") | precision("bf16") | layout("z1 z2 z3")),
    Refusal("has no loss scaling", precision("fp16_mixed") | layout("z1 z2 z3 tp pp")),
    Refusal("has no fp8", precision("fp8") | layout("z1 z2 z3 tp")),
    Refusal("deepspeed_z3 offloads everything", OPTIMIZER_OFFLOADED | layout("fsdp tp pp")),
    Refusal("deepspeed_z3 offloads everything", EVERYTHING_OFFLOADED | layout("ddp z1 z2")),
]


def refusals_of(row):
    return [rule for rule in REFUSALS if all(row.get(name) in values for name, values in rule.factors.items())]
