"""Turn dates in many spellings into ISO form, with an encoder-decoder transformer.

It plots where the decoder looks, which needs the `plot` extra.
"""

import argparse
import datetime

import numpy as np
from matplotlib.figure import Figure

import minitorch_ut as mt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--held-out", type=int, default=2000, metavar="DATES")
parser.add_argument("--plot", default="attention.png", metavar="FILE")
parser.add_argument("--device", default="auto")
options = parser.parse_args()

SPELLINGS = [
    "{day} {0:%B %Y}",
    "{0:%B} {day}, {0:%Y}",
    "{0:%A, %B} {day}, {0:%Y}",
    "{0:%a} {day} {0:%b %Y}",
    "the {day}{suffix} of {0:%B %Y}",
    "{0:%b}. {day}{suffix}, {0:%Y}",
    "{0:%d-%b-%Y}",
    "{0:%d.%m.%Y}",
    "{month}/{day}/{0:%Y}",
    "{0:%Y%m%d}",
]
# Tokens are ASCII codes, and these three control codes.
PAD, START, END = 0, 2, 3
BATCH = 64
generator = np.random.default_rng(0)


def spell(date):
    suffix = "th" if 10 < date.day < 20 else {1: "st", 2: "nd", 3: "rd"}.get(date.day % 10, "th")
    text = generator.choice(SPELLINGS).format(date, day=date.day, month=date.month, suffix=suffix)
    return text.upper() if generator.random() < 0.2 else text


def padded(texts):
    """Ids [count, the longest length], and each text's own length."""
    lengths = np.array([len(text) for text in texts])
    return np.array(
        [[*text.encode().ljust(lengths.max(), bytes([PAD]))] for text in texts]
    ), lengths


mt.seed(0)
first = datetime.date(1900, 1, 1)
dates = [first + datetime.timedelta(int(day)) for day in generator.permutation(200 * 365)]
held_out, seen = dates[: options.held_out], dates[options.held_out :][: options.steps * BATCH]
answers = [chr(START) + date.isoformat() + chr(END) for date in seen]
batches = mt.Batches(
    *padded([spell(date) for date in seen]), padded(answers)[0], batch_size=BATCH, drop_last=True
)

config = mt.models.TransformerConfig(128, 128, layers=2, heads=4, width=64)
model = mt.models.Transformer(config).to(options.device)
optimizer = mt.AdamW(model.parameters(), betas=(0.9, 0.98), clip_norm=1.0)
schedule = mt.warmup_stable_decay(2e-3, options.steps, warmup=options.steps // 20)


def step(source, lengths, target):
    logits = model(source, target[:, :-1], source_lengths=lengths)
    loss, grad = mt.cross_entropy(logits, target[:, 1:], ignore_index=PAD)
    model.backpropagate(grad)
    return loss


mt.Trainer(
    model,
    optimizer,
    batches,
    step=step,
    steps=options.steps,
    schedule=schedule,
    eval_every=max(options.steps // 10, 1),
).fit()

texts = [spell(date) for date in held_out]
source, lengths = padded(texts)
found = [
    bytes(ids).decode() for ids in model.translate(source, START, END, 12, source_lengths=lengths)
]
for text, answer in zip(texts[:5], found, strict=False):
    print(f"{text!r} -> {answer!r}")
right = [answer == date.isoformat() for answer, date in zip(found, held_out, strict=True)]
print(f"{np.mean(right):.2%} of {len(right)} held-out dates are exactly right")

text, answer = texts[0], held_out[0].isoformat()
inputs = padded([text])[0], padded([chr(START) + answer[:-1]])[0]
weights = mt.models.attention_weights(model.eval(), *inputs)["decoder.1.cross_attention"]
figure = Figure((7, 4), layout="tight")
axes = figure.subplots()
axes.imshow(weights[0].mean(0).numpy())  # [answer, text], averaged over the heads
axes.set_xticks(range(len(text)), text)
axes.set_yticks(range(len(answer)), answer)
figure.savefig(options.plot)
print(f"wrote {options.plot}")
